"""Networks that read or make sound."""

from torch import nn

from benchmarks.zoo.entry import Call, Entry


def whisper_front(width: int = 384) -> nn.Module:
    """The two convolutions that take 80 mel bands into Whisper's encoder."""
    return nn.Sequential(
        nn.Conv1d(80, width, 3, padding=1), nn.GELU(), nn.Conv1d(width, width, 3, 2, 1), nn.GELU()
    )


def whisper_encoder() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    heads = {"encoder_attention_heads": 6, "decoder_attention_heads": 6}
    config = WhisperConfig(d_model=384, encoder_layers=2, decoder_layers=1, max_source_positions=32, **heads)
    return Call(WhisperModel(config).encoder, lambda m, x: m(x).last_hidden_state)


def encodec() -> nn.Module:
    from transformers import EncodecConfig, EncodecModel

    return EncodecModel(EncodecConfig(num_filters=8))


def hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=128, initializer_range=0.08))


def dac_decoder() -> nn.Module:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig(encoder_hidden_size=8, decoder_hidden_size=128)).decoder


def wav2vec2() -> nn.Module:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=1, conv_dim=(64,) * 7))


ENTRIES = {
    "whisper_encoder": Entry(whisper_encoder, (1, 80, 64)),
    "encodec_decoder": Entry(lambda: encodec().decoder, (1, 128, 8)),
    "encodec_encoder": Entry(lambda: encodec().encoder, (1, 1, 2560)),
    "hifigan": Entry(hifigan, (1, 8, 80)),
    "dac_decoder_snake": Entry(dac_decoder, (1, 128, 8), least_gain=0.5),
    "wav2vec2_features": Entry(lambda: wav2vec2().feature_extractor, (1, 3200)),
    "wav2vec2_whole": Entry(lambda: Call(wav2vec2(), lambda m, x: m(x).last_hidden_state), (1, 3200)),
}
