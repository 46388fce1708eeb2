"""Fine-tunes a 7B model with QLoRA. Try `floplens run --target rtx4090 samples/qlora/train.py --batch 4`."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=str(Path(__file__).parent))
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--length", type=int, default=2048)
args = parser.parse_args()

four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, quantization_config=four_bits)
model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

texts = torch.randint(model.config.vocab_size, (1000, args.length))
settings = TrainingArguments(
    "tuned",
    per_device_train_batch_size=args.batch,
    gradient_checkpointing=True,
    gradient_checkpointing_kwargs={"use_reentrant": False},
    bf16=True,
    optim="paged_adamw_8bit",
)
Trainer(model, settings, train_dataset=[{"input_ids": text, "labels": text} for text in texts]).train()
model.save_pretrained("tuned")
