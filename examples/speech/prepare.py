"""Cut the decoder out of a Piper voice, and build it as FOLDER/decoder for any number of frames.

ONNX Runtime runs the part before it. Each sentence's features go to FOLDER/NAME.f32, for speak.cpp.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx.helper import make_tensor_value_info
from onnx.utils import Extractor

import convgen

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CHANNELS = 192
# In eSpeak's phonemes. Its letters are the phonetic alphabet's, whatever they look like.
SENTENCES = {
    "yes": "jˈɛs.",  # noqa: RUF001
    "hello": "həlˈoʊ wˈɜːld.",  # noqa: RUF001
    "lengths": "wˈʌn nˈɛt spˈiːks sˈɛntənsᵻz ʌv ˌɛni lˈɛŋθ.",  # noqa: RUF001
}


def cut(voice: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """What comes before `conv_pre`, and the decoder from there to the last Tanh."""
    nodes = voice.graph.node
    features = next(node.input[0] for node in nodes if "conv_pre" in node.name)
    audio = next(node.output[0] for node in reversed(nodes) if node.op_type == "Tanh")
    for name, shape in ((features, ["batch", CHANNELS, "frames"]), (audio, ["batch", 1, "samples"])):
        voice.graph.value_info.append(make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    parts, inputs = Extractor(voice), [each.name for each in voice.graph.input]
    return parts.extract_model(inputs, [features]), parts.extract_model([features], [audio])


def features_of(sentence: str, encoder: onnxruntime.InferenceSession, settings: dict) -> np.ndarray:
    """Channels by frames."""
    symbols = "_".join(f"^{sentence}$")  # a start, an end, and a pad between any two
    ids = [number for symbol in symbols for number in settings["phoneme_id_map"][symbol]]
    scales = [settings["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32(scales)}
    return encoder.run(None, inputs)[0][0]


def prepare(folder: Path, arch: str) -> onnx.ModelProto:
    """Returns the decoder that it built."""
    encoder, decoder = cut(onnx.load(hf_hub_download(REPOSITORY, VOICE)))
    net = convgen.compile(
        decoder, input=(1, CHANNELS, "frames"), sizes={"frames": 256}, arch=arch, device="emulator"
    )
    print(f"wrote {net.build(folder, 'decoder')}")

    settings = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    session = onnxruntime.InferenceSession(encoder.SerializeToString())
    for name, sentence in SENTENCES.items():
        features = features_of(sentence, session, settings)
        features.tofile(folder / f"{name}.f32")
        print(f"wrote {folder / name}.f32: {features.shape[1]} frames")
    return decoder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--arch", default="sm_80")
    prepare(**vars(parser.parse_args()))
