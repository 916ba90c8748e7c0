"""Fine-tune distilgpt2 with FSDP2. Stop it at any time and start it again, on the same ranks or others.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py

Needs `transformers`, and restarts.py beside it. It runs on GPUs with NCCL where there are some, and on the CPU with
gloo otherwise.
"""

import argparse
import logging
import os
from pathlib import Path

import restarts
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorkeep as tk


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub or on disk")
    parser.add_argument("--text", type=Path, default=argparse.__file__, help="a UTF-8 file to learn from")
    parser.add_argument("--root", default="runs/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--every", type=int, default=10)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    return parser.parse_args()


def join_ranks():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    restarts.init_process_group("nccl" if device == "cuda" else "gloo")
    return init_device_mesh(device, (dist.get_world_size(),))


def main():
    args = arguments()
    mesh = join_ranks()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tensorkeep").setLevel(logging.WARNING if dist.get_rank() else logging.INFO)
    torch.manual_seed(dist.get_rank())

    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    optim = torch.optim.AdamW(model.parameters(), lr=5e-5)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    samples = tokens.unfold(0, args.length, args.length)
    loader = tk.resumable(DataLoader(samples, batch_size=2, sampler=DistributedSampler(samples)))

    state = {"model": model, "optim": optim, "data": loader}
    with tk.Checkpointer(args.root, state, every=args.every, keep=2) as ckpt:
        step = ckpt.restore().step
        while step < args.steps:
            loader.sampler.set_epoch(loader.epoch)
            for batch in loader:
                loss = model(input_ids=batch, labels=batch).loss
                loss.backward()
                optim.step()
                optim.zero_grad()
                step += 1
                saving = ckpt.maybe_save(step)
                if dist.get_rank() == 0:
                    print(f"step {step}: loss {loss.item():.4f}", flush=True)
                if step == args.steps:
                    if saving is None:
                        ckpt.save(step)
                    break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
