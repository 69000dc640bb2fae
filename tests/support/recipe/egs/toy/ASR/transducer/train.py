"""A miniature recipe with the functions and the order of work of icefall's. ``--preflight`` picks the call to make."""

import argparse
import logging
import os
import random
from pathlib import Path

import sentencepiece as spm
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from data_module import ToyAsrDataModule
from lhotse.utils import fix_random_seed
from torch.nn.parallel import DistributedDataParallel
from toy_model import ToyModel

import preflight


class AttributeDict(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, key):
        if key in self:
            return self[key]
        raise AttributeError(key)


def get_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--exp-dir", default="transducer/exp")
    parser.add_argument("--bpe-model", default="data/lang/bpe.model")
    parser.add_argument("--encoder-dim", type=int, default=16)
    parser.add_argument("--use-ctc", type=int, default=0)
    parser.add_argument("--use-fp16", type=int, default=0)
    parser.add_argument("--start-batch", type=int, default=0)
    parser.add_argument("--num-steps", type=int, default=6)
    parser.add_argument("--preflight", choices=["check", "sampler"])
    parser.add_argument("--failing-rank", type=int)
    return parser


def compute_loss(params, model, sp, batch, is_training):
    if params.failing_rank is not None and dist.get_rank() == params.failing_rank and len(batch["inputs"]) > 60:
        raise ZeroDivisionError("this rank alone fails")
    supervisions = batch["supervisions"]
    with torch.set_grad_enabled(is_training):
        loss = model(batch["inputs"], supervisions["num_frames"], sp.encode(supervisions["text"], out_type=int))
    return loss, {}


def train_one_epoch(params, model, optimizer, sp, train_dl, rank):
    model.train()
    for batch in train_dl:
        params.batch_idx_train += 1
        loss, _ = compute_loss(params=params, model=model, sp=sp, batch=batch, is_training=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with open(params.exp_dir / f"steps-{rank}.txt", "a") as log:
            print(loss.item().hex(), *(cut.id for cut in batch["supervisions"]["cut"]), file=log)
        if rank == 0 and params.batch_idx_train == 3:
            saved = {"model": getattr(model, "module", model).state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(
                {**saved, "sampler": train_dl.sampler.state_dict(), **params}, params.exp_dir / "checkpoint-3.pt"
            )
        if params.batch_idx_train >= params.num_steps:
            return


def run(rank, world_size, args):
    params = AttributeDict(feature_dim=80, batch_idx_train=args.start_batch, **vars(args))
    fix_random_seed(42)
    params.exp_dir.mkdir(exist_ok=True)
    if world_size > 1:
        dist.init_process_group(
            "gloo", f"file://{params.exp_dir.resolve()}/store-{os.getppid()}", rank=rank, world_size=world_size
        )
    logging.info("Training started")
    sp = spm.SentencePieceProcessor()
    sp.load(params.bpe_model)
    model = ToyModel(params.encoder_dim, sp.get_piece_size())
    optimizer = torch.optim.Adam(model.parameters())
    state = None
    if params.start_batch:
        checkpoint = torch.load(params.exp_dir / f"checkpoint-{params.start_batch}.pt", weights_only=False)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        state = checkpoint["sampler"]
    if world_size > 1:
        model = DistributedDataParallel(model, find_unused_parameters=True)

    def is_usable(cut):
        random.random()
        return cut.duration <= 20 and len(sp.encode(cut.supervisions[0].text, out_type=str)) <= cut.num_frames // 4

    data = ToyAsrDataModule(args)
    train_dl = data.train_dataloaders(
        data.cuts("train").filter(is_usable), None if params.preflight == "sampler" else state
    )
    valid_dl = data.valid_dataloaders(data.cuts("dev"))
    given = {"model": model, "train_dl": train_dl, "optimizer": optimizer, "sp": sp, "params": params}
    given |= {"compute_loss": compute_loss, "valid_dl": valid_dl, "memory": "24MiB"}
    if params.preflight == "check":
        preflight.icefall.check(**given)
    if params.preflight == "sampler":
        sampler = preflight.icefall.sampler(**given, state=state)
        train_dl = preflight.icefall.with_sampler(train_dl, sampler)
    train_one_epoch(params, model, optimizer, sp, train_dl, rank)
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


def main():
    parser = get_parser()
    ToyAsrDataModule.add_arguments(parser)
    args = parser.parse_args()
    args.exp_dir = Path(args.exp_dir)
    if args.world_size > 1:
        mp.spawn(run, args=(args.world_size, args), nprocs=args.world_size, join=True)
    else:
        run(rank=0, world_size=1, args=args)


if __name__ == "__main__":
    main()
