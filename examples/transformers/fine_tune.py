"""Fine-tunes a model and its indexers on packed documents, with transformers' Trainer.

    python fine_tune.py MODEL documents.pt OUTPUT

``documents.pt`` holds a list of tensors of token ids. ``torchrun`` runs it on several GPUs.
"""

import argparse

import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from tercet.integrations.transformers import patch


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a model on Tercet's kernels.")
    parser.add_argument("model", help="a folder or a name on the Hub")
    parser.add_argument("documents", help="a list of tensors of token ids, from torch.save")
    parser.add_argument("output", help="the folder for the fine-tuned model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(patch(model, train_indexer=model.config.model_type != "kimi_linear"))
    on_gpu = torch.cuda.is_available()
    trainer = Trainer(
        model,
        TrainingArguments(
            args.output,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            save_strategy="no",
        ),
        data_collator=DataCollatorWithFlattening(),  # one row, whose position_ids restart
        train_dataset=[{"input_ids": ids.tolist()} for ids in torch.load(args.documents)],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
