"""Object proposals in JAX: the few hundred boxes in an image most likely to hold an object."""

from proposal_jax.core.model import Model
from proposal_jax.core.proposals import Proposals
from proposal_jax.data.annotations import Annotation
from proposal_jax.data.coco import read_coco
from proposal_jax.data.images import read_image
from proposal_jax.data.voc import read_voc
from proposal_jax.data.yolo import read_yolo
from proposal_jax.errors import InputError
from proposal_jax.evaluation.metrics import evaluate
from proposal_jax.evaluation.precision import evaluate_precision
from proposal_jax.inference.api import propose, propose_many
from proposal_jax.inference.combination import combine_models
from proposal_jax.inference.crops import crop_boxes
from proposal_jax.inference.maps import contour_and_symmetry, superpixels, thin
from proposal_jax.inference.masks import predict_masks
from proposal_jax.inference.ranking import rank, refine
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.methods.refined.settings import RefinedSettings
from proposal_jax.ops.nms import PaddedProposals
from proposal_jax.ops.roi_align import roi_align
from proposal_jax.proposal_files.api import generate
from proposal_jax.proposal_files.formats.native import ProposalFile
from proposal_jax.registry import load, load_mask_head, load_network
from proposal_jax.training.api import train
from proposal_jax.visualization import draw, draw_maps, draw_matches, draw_superpixels

__all__ = [
    "Annotation",
    "CascadeSettings",
    "InputError",
    "Model",
    "PaddedProposals",
    "ProposalFile",
    "Proposals",
    "RefinedSettings",
    "combine_models",
    "contour_and_symmetry",
    "crop_boxes",
    "draw",
    "draw_maps",
    "draw_matches",
    "draw_superpixels",
    "evaluate",
    "evaluate_precision",
    "generate",
    "load",
    "load_mask_head",
    "load_network",
    "predict_masks",
    "propose",
    "propose_many",
    "rank",
    "read_coco",
    "read_image",
    "read_voc",
    "read_yolo",
    "refine",
    "roi_align",
    "superpixels",
    "thin",
    "train",
]
