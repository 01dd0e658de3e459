"""The peers' training, each in a process of its own: `python peers.py NAME TRAIN TEST OUTPUT_DIRECTORY` prints JSON.

Each uses a GPU if there is one and bf16 where that is fast, and batches rows of like length. Only the training loop
is timed.
"""

import json
import random
import resource
import sys
import time
from collections import Counter

import torch
from common import DECODER, ENCODER, read_rows
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from finetune.model.device import bound_kernel_caches, has_fast_bf16, select_device

FEW_ROWS = 2000  # below it, smaller batches give a peer enough steps
DEVICE = select_device("auto")
ON_CPU, BF16 = DEVICE.type == "cpu", has_fast_bf16(DEVICE)
DTYPE = torch.bfloat16 if BF16 else torch.float32
PASS_TOKENS = 4096 if ON_CPU else 32_768  # a larger batch is accumulated, or long rows would not fit in memory


def create_lora_config(task):
    from peft import LoraConfig

    return LoraConfig(task_type=task, r=16, lora_alpha=32, target_modules="all-linear")


def pad_batch(model, tokenizer, rows):
    """A causal model never sees padding on its right, and without a mask it takes the kernel that is twice as fast."""
    batch = tokenizer.pad(rows, return_tensors="pt", padding_side="right")
    if any(getattr(module, "is_causal", False) for module in model.modules()):
        del batch["attention_mask"]
    return batch.to(DEVICE)


@torch.inference_mode()
def classify_texts(model, tokenizer, texts, batch_size=64):
    tokens = tokenizer(texts, truncation=True)
    ids = tokens["input_ids"]
    order, labels = sorted(range(len(ids)), key=lambda row: len(ids[row])), {}
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        batch = pad_batch(model, tokenizer, {key: [values[row] for row in rows] for key, values in tokens.items()})
        labels.update(zip(rows, model(**batch).logits.float().softmax(-1).argmax(-1).tolist(), strict=True))
    return [model.config.id2label[labels[row]] for row in range(len(ids))]


def extract_texts(rows):
    """The input, paired with its instruction where those differ."""
    if len({row["instruction"] for row in rows}) == 1:
        return [row["input"] for row in rows]
    return [(row["instruction"], row["input"]) for row in rows]


def train_classifier(name, train, test, output_directory, epochs, rate, with_lora):
    from transformers import get_linear_schedule_with_warmup

    labels = sorted({row["decision_token"] for row in train})
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(labels)), pad_token_id=tokenizer.pad_token_id,
        dtype=DTYPE if with_lora else torch.float32,
    ).to(DEVICE)  # fmt: skip
    tokens = tokenizer(extract_texts(train), truncation=True)
    if with_lora:
        from peft import get_peft_model

        if ON_CPU and BF16 and max(map(len, tokens["input_ids"])) <= 512:
            model.set_attn_implementation("eager")  # there the fused kernel's backward pass is slower
        model = get_peft_model(model, create_lora_config("SEQ_CLS"))
    rows = [
        {key: values[n] for key, values in tokens.items()} | {"labels": labels.index(row["decision_token"])}
        for n, row in enumerate(train)
    ]
    size = 32 if len(rows) >= FEW_ROWS else 8
    steps = epochs * -(-len(rows) // size)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    start_clocks = read_clocks()
    for _ in range(epochs):
        rows.sort(key=lambda row: len(row["input_ids"]) + 4 * random.random())
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        for batch in random.sample(batches, len(batches)):
            rows_per_pass = max(1, PASS_TOKENS // max(len(row["input_ids"]) for row in batch))
            for part in (batch[start : start + rows_per_pass] for start in range(0, len(batch), rows_per_pass)):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BF16):
                    loss = model(**pad_batch(model, tokenizer, part)).loss
                (loss * len(part) / len(batch)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    result = measure_usage(start_clocks)
    model = (model.merge_and_unload() if with_lora else model).to(DTYPE).eval()
    model.set_attn_implementation("sdpa")
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    predictions = classify_texts(model, tokenizer, extract_texts(test), size)
    return result | score_predictions(predictions, test)


def score_predictions(predictions, test):
    correct_count = sum(prediction == row["decision_token"] for prediction, row in zip(predictions, test, strict=True))
    return {"accuracy": correct_count / len(test), "predictions": predictions}


def train_majority(train, test, output_directory):
    return score_predictions([Counter(row["decision_token"] for row in train).most_common(1)[0][0]] * len(test), test)


def train_tfidf(train, test, output_directory):
    """Word and character n-grams into a linear SVM."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    texts = [
        [text if isinstance(text, str) else "\n".join(text) for text in extract_texts(rows)] for rows in (train, test)
    ]
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True)
    start_clocks = read_clocks()
    model = make_pipeline(make_union(words, letters), LinearSVC())
    model.fit(texts[0], [row["decision_token"] for row in train])
    return measure_usage(start_clocks) | score_predictions(model.predict(texts[1]).tolist(), test)


def train_sequence_classifier(train, test, output_directory):
    return train_classifier(DECODER, train, test, output_directory, epochs=1, rate=1e-3, with_lora=True)


def train_minilm(train, test, output_directory):
    epochs, rate = (3, 3e-4) if len(train) >= FEW_ROWS else (4, 1e-4)
    return train_classifier(ENCODER, train, test, output_directory, epochs, rate, with_lora=False)


def train_sft(train, test, output_directory):
    """One epoch of TRL, then the reply to each test row, given its true label."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def prompt(row):
        return [{"role": "user", "content": f"{row['instruction']}\n{row['input']}"}]

    rows = [{"prompt": prompt(row), "completion": [{"role": "assistant", "content": row["output"]}]} for row in train]
    config = SFTConfig(
        output_directory, num_train_epochs=1, per_device_train_batch_size=8, learning_rate=7e-4, warmup_steps=0.06,
        use_cpu=ON_CPU, bf16=BF16, activation_checkpointing=False, train_sampling_strategy="group_by_length",
        save_strategy="no", report_to="none",
    )  # fmt: skip
    model = AutoModelForCausalLM.from_pretrained(DECODER, dtype=DTYPE)
    trainer = SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), peft_config=create_lora_config("CAUSAL_LM")
    )
    start_clocks = read_clocks()
    trainer.train()
    result = measure_usage(start_clocks) | {"replies": []}
    model, tokenizer = (
        trainer.model.merge_and_unload().eval(),
        AutoTokenizer.from_pretrained(DECODER, padding_side="left"),
    )
    for start in range(0, len(test), 16):
        texts = [
            tokenizer.apply_chat_template(prompt(row), tokenize=False, add_generation_prompt=True)
            + f"{row['decision_token']}\n"
            for row in test[start : start + 16]
        ]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        ids = model.generate(**batch, max_new_tokens=40, do_sample=False, use_cache=True)[:, batch.input_ids.shape[1] :]
        result["replies"] += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return result


def read_clocks():
    return {"seconds": time.perf_counter(), "core_seconds": time.process_time()}


def measure_usage(start_clocks):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {name: now - start_clocks[name] for name, now in read_clocks().items()} | {"memory_mb": peak}


if __name__ == "__main__":
    peer, train_path, test_path, output = sys.argv[1:]
    bound_kernel_caches()
    random.seed(0)
    torch.manual_seed(0)
    functions = train_majority, train_tfidf, train_sequence_classifier, train_minilm, train_sft
    peers = {function.__name__.removeprefix("train_"): function for function in functions}
    print("\n" + json.dumps(peers[peer](read_rows(train_path), read_rows(test_path), output)))
