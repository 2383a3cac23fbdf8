"""The model card that travels with every model."""

from statistics import fmean

from omtseg.config.layers import to_yaml
from omtseg.config.task import Task
from omtseg.models.saved import ModelDescription
from omtseg.storage.markup import markdown_table, markdown_text

# By the name of the view or network that each paper introduced.
PAPERS = {
    "omt": "Lin et al., *A novel 2-phase residual U-net algorithm combined with optimal mass transportation for 3D "
    "brain tumor detection and segmentation*, 2022.",
    "res-gated": "Gammoudi, Ghozi and Mahjoub, on Res-Gated-3DUNet, 2024.",
    "dense-2d": "Wu et al., *Multimodal brain tumor image segmentation based on DenseNet*, 2024.",
    "ddb": "*Research and Analysis of Brain Glioma Imaging Based on Deep Learning*.",
}


def model_card(model: ModelDescription, about: str = "") -> str:
    """`about` is Markdown on what the description cannot know, such as where the data came from."""
    settings, training, task = model.settings, model.training, model.task
    rows = [
        [
            split,
            str(found.cases),
            *(f"{found.dice[name]:.3f}" if name in found.dice else "" for name in task.region_names),
        ]
        for split, found in model.scores.items()
    ]
    table = markdown_table(["Split", "Cases", *task.region_names], rows)
    caveat = "Mean Dice on the scans' own grids. Validation cases flatter a little, as they also guided the training."
    scores = f"{table}\n\n{caveat}" if rows else "None: no case was held out."
    used = [PAPERS[name] for name in (settings.view.name, settings.network.name) if name in PAPERS]
    citations = "\n".join(f"- {source}" for source in ["omtseg, in the version above.", *used])
    origin = f" It was fine-tuned from the model `{training.started_from}`." if training.started_from else ""
    sequences = "any of " * model.takes_subsets + ", ".join(map(markdown_text, task.sequences))
    about += "\n" * bool(about)
    return f"""# omtseg model `{model.id}`

Segments brain MRI ({sequences}), and writes {markdown_text(task.name)} labels.

    omtseg predict THIS_FOLDER SCANS OUT

{_classes(task)}

{about}## Intended use

Research only, never diagnosis or treatment. Expect lower scores on other scanners, populations,
tumour types and stages of treatment than it was trained on.

## Training

{training.cases} cases of {training.patients} patients, with the network `{settings.network.name}` in the view \
`{settings.view.name}`. It averages {model.members} fold(s).{origin}
It stores one-way fingerprints of those scans, so that they are never scored as new, and no name or path.

## Scores

{scores}
{_subsets(model)}
## Settings

```yaml
{to_yaml(settings.model_dump(mode="json")).decode()}```

Made with {", ".join(f"{name} {version}" for name, version in model.versions.items())}.

## Citations

Cite the data that it was trained on, under that data's own terms, and the method:

{citations}
"""


def _subsets(model: ModelDescription) -> str:
    if not model.subsets:
        return ""
    regions = model.task.region_names
    rows = [
        [
            ", ".join(scores.sequences),
            *(f"{dice:.3f}" for dice in (*map(scores.dice.__getitem__, regions), fmean(scores.dice.values()))),
        ]
        for scores in model.subsets
    ]
    return f"""
This is the mean Dice of {model.subsets[0].cases} validation cases from each subset of the sequences, without voting.

{markdown_table(["Sequences", *regions, "Mean"], rows)}

A region gets no volume in `cases.csv` from a subset that cannot show it: enhancing tumour without T1CE, or one that
scores under two thirds of its Dice with all the sequences, on ten cases or more.
"""


def _classes(task: Task) -> str:
    rows = [
        [
            str(kind.values[0]),
            kind.name,
            ", ".join(region.name for region in task.regions if kind.name in region.classes),
        ]
        for kind in task.classes
        if kind.name not in task.absent
    ]
    absent = f"\n\nNo training case had {markdown_text(' or '.join(task.absent))}, so the model does not look for it."
    return markdown_table(["Value", "Class", "In the regions"], rows) + (absent if task.absent else "")
