"""Real architectures in PyTorch. Nothing is downloaded, and `seeding` gives them weights.

Most need torchvision, timm, diffusers or transformers, which are imported only when one is built.
"""

from benchmarks.zoo import audio, classification, detection, generation, segmentation

# At sizes that the emulator can run.
SMALL = {
    name: entry
    for kind in (classification, detection, segmentation, generation, audio)
    for name, entry in kind.ENTRIES.items()
}

# Some, at the sizes that they are deployed at.
FULL = {
    name: SMALL[name].at(*shape)
    for name, shape in {
        "resnet50": (128, 3, 224, 224),
        "mobilenetv2": (32, 3, 224, 224),
        "efficientnet_b0": (32, 3, 224, 224),
        "convnext_tiny": (32, 3, 224, 224),
        "densenet121": (32, 3, 224, 224),
        "sd_vae_decoder": (1, 4, 64, 64),
        "nnunet3d": (1, 3, 128, 128, 128),
        "esrgan": (1, 3, 256, 256),
        "hifigan": (1, 400, 80),
    }.items()
}
