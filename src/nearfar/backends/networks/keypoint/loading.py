"""Loads a model directory's network in PyTorch: for GPUs, float32 export and fine-tuning."""

from pathlib import Path

from nearfar.backends import model_directory
from nearfar.backends.manifests import KeypointManifest
from nearfar.backends.networks.engine import ModuleEngine
from nearfar.backends.networks.keypoint.architecture import KeypointConfig
from nearfar.backends.networks.keypoint.detector import DecodingConfig, KeypointDetectorModule
from nearfar.backends.networks.keypoint.ground import GroundPlane
from nearfar.backends.networks.keypoint.network import KeypointNetwork
from nearfar.backends.networks.local import BoxEnlarger
from nearfar.backends.networks.weights import load_weights
from nearfar.core.config import parse_settings


def load_module(path: Path, manifest: KeypointManifest) -> KeypointDetectorModule:
    architecture = parse_settings(KeypointConfig, manifest.architecture, f"{path} is corrupt")
    network = KeypointNetwork(architecture, len(manifest.classes))
    load_weights(network, model_directory.verify_file(path, manifest, model_directory.WEIGHTS))
    if manifest.local:
        network.enlargement = BoxEnlarger(manifest.local, manifest.classes, manifest.pixels)
    return build_module(network, manifest)


def build_module(network: KeypointNetwork, manifest: KeypointManifest) -> KeypointDetectorModule:
    ground = GroundPlane(manifest.classes, manifest.ground) if manifest.ground else None
    decoding = parse_settings(DecodingConfig, manifest.decoding, "decoding")
    return KeypointDetectorModule(network, decoding, ground, has_order=manifest.has_order).eval()


def load_engine(path: Path, manifest: KeypointManifest, device: str) -> ModuleEngine:
    detector = load_module(path, manifest)
    return ModuleEngine(detector, detector.output_names, device)
