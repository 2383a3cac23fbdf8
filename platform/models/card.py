"""The model card that travels with every model."""

from omtseg.config.layers import to_yaml
from omtseg.data.labels import REGIONS
from omtseg.models.saved import ModelDescription

# By the name of the view or network that each paper introduced.
PAPERS = {
    "omt": "Lin et al., *A novel 2-phase residual U-net algorithm combined with optimal mass transportation for 3D "
    "brain tumor detection and segmentation*, 2022.",
    "res-gated": "Gammoudi, Ghozi and Mahjoub, on Res-Gated-3DUNet, 2024.",
    "dense-2d": "Wu et al., *Multimodal brain tumor image segmentation based on DenseNet*, 2024.",
    "ddb": "*Research and Analysis of Brain Glioma Imaging Based on Deep Learning*.",
}


def model_card(model: ModelDescription) -> str:
    settings, training = model.settings, model.training
    rows = [
        f"| {split} | {found.cases} | " + " | ".join(f"{found.dice[region]:.3f}" for region in REGIONS) + " |"
        for split, found in model.scores.items()
    ]
    table = "\n".join(["| Split | Cases | WT | TC | ET |", "|---|---|---|---|---|", *rows])
    caveat = "Mean Dice on the scans' own grids. Validation cases also chose the checkpoints, so they flatter a little."
    scores = f"{table}\n\n{caveat}" if rows else "None: no case was held out."
    used = [PAPERS[name] for name in (settings.view.name, settings.network.name) if name in PAPERS]
    citations = "\n".join(f"- {source}" for source in ["omtseg, in the version above.", *used])
    origin = f" It was fine-tuned from the model `{training.started_from}`." if training.started_from else ""
    return f"""# omtseg model `{model.id}`

Segments gliomas in brain MRI ({", ".join(settings.data.modalities)}), and writes `{model.labels}` labels.

    omtseg predict THIS_FOLDER SCANS OUT

## Intended use

Research only, never diagnosis or treatment. Scans must be pre-operative, co-registered and skull-stripped.
Expect lower scores on other scanners, populations and tumour types than it was trained on.

## Training

{training.cases} cases of {training.patients} patients, with the network `{settings.network.name}` in the view \
`{settings.view.name}`. It averages {model.members} fold(s).{origin}
It stores one-way fingerprints of those scans, so that they are never scored as new, and no name or path.

## Scores

{scores}

## Settings

```yaml
{to_yaml(settings.model_dump(mode="json")).decode()}```

Made with {", ".join(f"{name} {version}" for name, version in model.versions.items())}.

## Citations

Cite the data that it was trained on, under that data's own terms, and the method:

{citations}
"""
