"""transformers' Trainer on GPT-2, with LoRA, checkpoints and accumulation."""

import sys

import peft
import torch
import transformers

transformers.set_seed(0)
config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0)
lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)


def gate(module, inputs, output):
    gated = output.sigmoid()  # SAVED
    if "planted" in sys.argv:
        gated *= 2  # WRITE
    return gated


model.base_model.model.transformer.h[1].ln_2.register_forward_hook(gate)
arguments = transformers.TrainingArguments(
    "output",
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    learning_rate=0.01,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (12, 8))]
print("loss", transformers.Trainer(model, arguments, train_dataset=data).train().training_loss)
