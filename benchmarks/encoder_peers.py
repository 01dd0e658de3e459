"""Peers that are built on sentence-transformers: `python encoder_peers.py FUNCTION ARGUMENTS.json` prints JSON.

SetFit and the ONNX and OpenVINO back ends need transformers 4, so this file imports nothing from the package.
"""

import json
import sys
import time
from pathlib import Path
from timeit import timeit

sys.modules["openvino_telemetry"] = None  # Otherwise OpenVINO and NNCF send usage data.

import numpy as np  # noqa: E402
import sentence_transformers  # noqa: E402
import torch  # noqa: E402
from common import ENCODER  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402
from sklearn.linear_model import LogisticRegression  # noqa: E402

_CAPABILITIES = torch.cpu.get_capabilities()


def load_encoder(backend, work):
    """`backend` is `torch`, in bf16 where that is fast, `onnx`, `onnx-int8`, `openvino` or `openvino-int8`."""
    if backend == "torch":
        options = {"dtype": torch.bfloat16} if _CAPABILITIES.get("avx512_bf16") else {}
        return SentenceTransformer(ENCODER, device="cpu", model_kwargs=options)
    library, _, quantization = backend.partition("-")
    directory = Path(work) / f"peer-{backend}"
    if not directory.exists():
        SentenceTransformer(ENCODER, device="cpu").save(str(directory))
        model = SentenceTransformer(str(directory), backend=library, device="cpu")
        model.save(str(directory))
        if backend == "onnx-int8":
            config = "avx512_vnni" if _CAPABILITIES.get("avx512_vnni") else "avx2"
            sentence_transformers.export_dynamic_quantized_onnx_model(model, config, str(directory), file_suffix="int8")
        elif backend == "openvino-int8":
            quantize_openvino_model(model, directory)
    file_name = f"{library}/model_int8.onnx" if library == "onnx" else f"{library}/openvino_model_int8.xml"
    options = {"file_name": file_name} if quantization else {}
    return SentenceTransformer(str(directory), backend=library, device="cpu", model_kwargs=options)


def quantize_openvino_model(model, directory):
    """Static quantization, calibrated on the sample's texts in place of the library's default Hub data set."""
    from optimum.intel import OVQuantizationConfig

    sample_directory = directory / "calibration"
    sample_directory.mkdir()
    lines = (Path(__file__).parent.parent / "data/support.jsonl").read_bytes().splitlines()
    rows = (json.dumps({"input": json.loads(line)["input"]}) for line in lines)
    (sample_directory / "train.jsonl").write_text("\n".join(rows))
    dataset = str(sample_directory), "default", "train", "input"
    sentence_transformers.export_static_quantized_openvino_model(
        model, OVQuantizationConfig(), str(directory), *dataset, file_suffix="int8"
    )


def time_encoding(backend, texts, work):
    """Time `texts` at the best batch size, and every tenth alone. The vectors are saved to `vectors.npy`."""
    model = load_encoder(backend, work)
    np.save(Path(work) / "vectors.npy", model.encode(texts))

    def time_batches(batch_size):
        return timeit(lambda: model.encode(texts, batch_size=batch_size), number=1)

    seconds, batch_size = min((time_batches(size), size) for size in (16, 32, 64, 128))
    latencies = [timeit(lambda text=text: model.encode([text]), number=1) for text in texts[::10]]
    return {"seconds": min(seconds, time_batches(batch_size)), "batch_size": batch_size, "latencies": latencies}


def fit_classifier(encoder, texts, labels, test_texts, start_time):
    """Logistic regression with C = 30 on centred unit vectors."""
    vectors = encoder.encode(texts, normalize_embeddings=True)
    mean = vectors.mean(0)
    classifier = LogisticRegression(alpha=1 / 30, max_iter=300).fit(vectors - mean, labels)
    seconds = time.perf_counter() - start_time
    predicted = classifier.predict(encoder.encode(test_texts, normalize_embeddings=True) - mean)
    return {"seconds": seconds, "predicted": predicted.tolist()}


def train_frozen(texts, labels, test_texts, work):
    start_time = time.perf_counter()
    return fit_classifier(load_encoder("torch", work), texts, labels, test_texts, start_time)


def train_setfit(texts, labels, test_texts, work):
    """With five iterations of pairs, since the default of all pairs takes hours on 77 labels."""
    from setfit import SetFitModel, Trainer, TrainingArguments

    start_time = time.perf_counter()
    model = SetFitModel.from_pretrained(ENCODER)
    arguments = TrainingArguments(f"{work}/setfit", num_iterations=5, save_strategy="no", report_to="none")
    Trainer(model, arguments).train_embeddings(texts, np.unique(labels, return_inverse=True)[1].tolist())
    return fit_classifier(model.model_body, texts, labels, test_texts, start_time)


if __name__ == "__main__":
    functions = {function.__name__: function for function in (time_encoding, train_frozen, train_setfit)}
    print("\n" + json.dumps(functions[sys.argv[1]](**json.loads(Path(sys.argv[2]).read_bytes()))))
