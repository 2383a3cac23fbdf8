# One image for the head, CPU and GPU workers: PyPI's torch brings its own CUDA libraries.
# They are CUDA 13's, which need NVIDIA driver 580 or later and a Turing card (such as a T4) or newer.
# From the repository root: docker build -f k8s/Dockerfile -t omtseg:0.2.0 .
FROM python:3.14-slim-bookworm

# KubeRay's health probes call wget. torch.compile needs g++, and so does pyjpegls, which has no wheel for this Python.
# Debian keeps only a package's newest version, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ procps wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: KubeRay starts Ray from a login shell, which resets PATH.
# torch is gigabytes, so it has a layer that outlives changes to the source.
WORKDIR /opt/omtseg
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt torch
COPY pyproject.toml README.md ./
COPY platform platform
RUN pip install --no-cache-dir -c constraints.txt ".[clinical]"

RUN useradd --create-home --uid 1000 --user-group omtseg
USER 1000:1000
WORKDIR /home/omtseg

# Ray posts a usage report even with its statistics off, unless the address is unusable.
# Some clouds mount the NVIDIA driver under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:

CMD ["omtseg", "--help"]
