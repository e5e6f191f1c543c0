__version__ = "0.1.0"

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Each name is imported from its chapter on first use, so that torch and OR-Tools load only when needed.
_HOMES = {
    "load_dataset": "common.datasets",
    "load_image_folder": "common.image_folders",
    "plot_code": "ecoc.coding",
    "summarize_code": "ecoc.coding",
    "make_code": "ecoc.designs",
    "decode": "ecoc.decoding",
    "learn_code": "ecoc.learned_codes",
    "couple": "ecoc.probabilities",
    "plot_reliability": "ecoc.probabilities",
    "ECOCClassifier": "ecoc.classifier",
    "IncrementalSVC": "svm.classifier",
    "Augment": "deep.augmentation",
    "plot_history": "deep.training",
    "train_network": "deep.training",
    "make_network": "deep.architectures",
    "DeepECOCClassifier": "deep.classifier",
    "add_ecoc_head": "deep.backbones",
    "class_confusion": "similarity.confusion",
    "confusion_to_weights": "similarity.weights",
    "plot_weights": "similarity.weights",
    "MuteCode": "mute.design",
    "design_mute": "mute.design",
    "CodedNetwork": "mute.network",
    "evaluate_robustness": "robustness.report",
    "corrupt": "robustness.corruptions",
    "compare_robustness": "robustness.comparison",
    "plot_budgets": "robustness.comparison",
    "plot_robustness": "robustness.comparison",
    "plot_bit_errors": "robustness.looking_inside",
    "plot_features": "robustness.looking_inside",
    "plot_gallery": "robustness.looking_inside",
    "reproduce": "experiments.reproduce",
    "read_results": "experiments.results",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from ecoc_lit.common.datasets import load_dataset as load_dataset
    from ecoc_lit.common.image_folders import load_image_folder as load_image_folder
    from ecoc_lit.deep.architectures import make_network as make_network
    from ecoc_lit.deep.augmentation import Augment as Augment
    from ecoc_lit.deep.backbones import add_ecoc_head as add_ecoc_head
    from ecoc_lit.deep.classifier import DeepECOCClassifier as DeepECOCClassifier
    from ecoc_lit.deep.training import plot_history as plot_history
    from ecoc_lit.deep.training import train_network as train_network
    from ecoc_lit.ecoc.classifier import ECOCClassifier as ECOCClassifier
    from ecoc_lit.ecoc.coding import plot_code as plot_code
    from ecoc_lit.ecoc.coding import summarize_code as summarize_code
    from ecoc_lit.ecoc.decoding import decode as decode
    from ecoc_lit.ecoc.designs import make_code as make_code
    from ecoc_lit.ecoc.learned_codes import learn_code as learn_code
    from ecoc_lit.ecoc.probabilities import couple as couple
    from ecoc_lit.ecoc.probabilities import plot_reliability as plot_reliability
    from ecoc_lit.experiments.reproduce import reproduce as reproduce
    from ecoc_lit.experiments.results import read_results as read_results
    from ecoc_lit.mute.design import MuteCode as MuteCode
    from ecoc_lit.mute.design import design_mute as design_mute
    from ecoc_lit.mute.network import CodedNetwork as CodedNetwork
    from ecoc_lit.robustness.comparison import compare_robustness as compare_robustness
    from ecoc_lit.robustness.comparison import plot_budgets as plot_budgets
    from ecoc_lit.robustness.comparison import plot_robustness as plot_robustness
    from ecoc_lit.robustness.corruptions import corrupt as corrupt
    from ecoc_lit.robustness.looking_inside import plot_bit_errors as plot_bit_errors
    from ecoc_lit.robustness.looking_inside import plot_features as plot_features
    from ecoc_lit.robustness.looking_inside import plot_gallery as plot_gallery
    from ecoc_lit.robustness.report import evaluate_robustness as evaluate_robustness
    from ecoc_lit.similarity.confusion import class_confusion as class_confusion
    from ecoc_lit.similarity.weights import confusion_to_weights as confusion_to_weights
    from ecoc_lit.similarity.weights import plot_weights as plot_weights
    from ecoc_lit.svm.classifier import IncrementalSVC as IncrementalSVC


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ecoc_lit' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"ecoc_lit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
