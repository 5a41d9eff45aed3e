"""`library_programs.py NAME` uses a library as its own manual does, and knows nothing of ortkiln.

It prints its result as JSON. Then, for each line that it reads, it prints the seconds that its work takes.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The kiln was fired overnight, and opened at noon on the second day.",
    "A compiler turns the model into machine code for this processor.",
    "Rain is expected in the north, with clear skies further south.",
    "She paid for the tickets and waited on the platform for the last train.",
]


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (960, 320), "white")
    for row, sentence in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((20, 30 + 70 * row), sentence, "black", ImageFont.load_default(26))
    engine = RapidOCR()

    def read():
        result = engine(np.asarray(page))
        return [list(result.txts), result.boxes.tolist(), list(result.scores)]

    return read


def faster_whisper():
    """Its voice detector, which is all that it runs on ONNX Runtime."""
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    seconds = np.arange(30 * 16000) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(5 * seconds)) / 16000
    formants = 550 + 250 * np.sin(19 * seconds), 1500 + 500 * np.sin(13 * seconds)
    voice = sum(np.sin(k * phase) / (1 + ((130 * k - at) / 90) ** 2) for k in range(1, 20) for at in formants)
    audio = (0.1 * voice * np.sin(11 * seconds) ** 2 * (seconds % 10 < 5)).astype(np.float32)
    probabilities = get_vad_model()(audio[: 512 * 900]).tolist()
    return lambda: [get_speech_timestamps(audio), probabilities]


def magika():
    from magika import Magika

    model, files = Magika(), [Path(module.__file__) for module in (json, os, statistics)]
    files.append(Path(__file__).parent.parent / "LICENSE")
    return lambda: [[str(result.output.label), result.score] for result in map(model.identify_path, files)]


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    plain = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # so that the results can be compared
    return lambda: [chunk.audio_float_array[::16].tolist() for chunk in voice.synthesize(SENTENCES[0], plain)]


def fastembed():
    from fastembed import TextEmbedding
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]))
    with tempfile.TemporaryDirectory() as flat:  # as fastembed expects it
        for file in [*folder.glob("*.json"), folder / "onnx/model.onnx"]:
            Path(flat, file.name).symlink_to(file)
        model = TextEmbedding(MINILM, specific_model_path=flat)
        in_workers = [vector.tolist() for vector in model.embed(SENTENCES * 4, batch_size=4, parallel=2)]
    return lambda: [[vector.tolist() for vector in model.embed(SENTENCES * 2)], in_workers]


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        "Xenova/all-MiniLM-L6-v2", backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"}
    )
    return lambda: model.encode(SENTENCES * 2).tolist()


def onnxruntime_genai():
    """GENAI_MODEL names a folder that its model builder has written."""
    import onnxruntime_genai as og

    model = og.Model(os.environ["GENAI_MODEL"])
    tokenizer = og.Tokenizer(model)
    prompt = tokenizer.encode(" ".join(SENTENCES * 2) + " " + SENTENCES[0])
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompt) + 32)

    def generate():
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return tokenizer.decode(generator.get_sequence(0)[len(prompt) :])

    return generate


PROGRAMS = {
    program.__name__.replace("_", "-"): program
    for program in (rapidocr, faster_whisper, magika, piper, fastembed, sentence_transformers, onnxruntime_genai)
}

if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # Libraries print too.
        work = PROGRAMS[sys.argv[1]]()
        work()
        print(json.dumps(work()), file=answers)
        for _ in sys.stdin:
            marks = [time.perf_counter()]
            while marks[-1] < marks[0] + 0.2:
                work()
                marks.append(time.perf_counter())
            print(statistics.median(np.diff(marks)), file=answers)
