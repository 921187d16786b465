"""Scripts for Trainer and Accelerate, which must give what they give under DDP."""

import copy

import accelerate
import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn

from unchanged.jobs import (
    WORDS,
    accelerator,
    arguments,
    bert,
    case,
    causal,
    causal_lm,
    llama,
    load,
    logits,
    lora,
    mlp,
    outputs,
    rows,
    saved,
    sgd,
    steps,
    tied_llama,
    trained,
    trainer,
    weights,
)


def labelled():
    return [{"input_ids": row["input_ids"], "labels": int(row["labels"][0]) % 3} for row in rows()]


BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 4}
BEST |= {
    "load_best_model_at_end": True,
    "save_total_limit": 1,
    "greater_is_better": True,
    "metric_for_best_model": "loss",
}


def with_tensor_parallelism(job, **changes):
    """Two ranks that split the model share a batch of four, where under DDP each has two of its rows."""
    split = job.side != "ddp"
    config = job.deepspeed(tensor_parallel={"autotp_size": 2})
    return arguments(deepspeed=config, per_device_train_batch_size=4 if split else 2, **changes)


def even_qwen3():
    return causal_lm("qwen3", num_key_value_heads=2, head_dim=8, vocab_size=20)


@case()
def prepared_average_resumes_beside_its_model(job):
    own = accelerator()
    model = mlp()
    average = copy.deepcopy(model)
    model, average, optimizer = own.prepare(model, average, sgd(model))

    def train():
        for _ in range(3):
            steps(job, own, model, optimizer, count=1)
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                    slow.lerp_(fast, 0.1)

    train()
    own.save_state("state")
    train()
    own.wait_for_everyone()
    own.load_state("state")
    return weights(model) | weights(average, "average ")


@case()
def usage_in_a_buffer_is_summed_over_the_ranks_after_the_step(job):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(7, 4), nn.Parameter(torch.randn(4, 7, 3) / 3)
            self.register_buffer("bias", torch.zeros(4))
            self.register_buffer("usage", torch.zeros(4))

        def forward(self, x):
            scores = self.gate(x).sigmoid()
            chosen = (scores + self.bias).argmax(-1)
            self.usage += torch.bincount(chosen, minlength=4)
            return scores.gather(1, chosen[:, None]) * torch.einsum("bi,bio->bo", x, self.experts[chosen])

    own = accelerator()
    model = Routed()
    wrapped, optimizer = own.prepare(model, sgd(model))
    for _ in range(4):
        steps(job, own, wrapped, optimizer, count=1)
        usage = own.reduce(model.usage, "sum")
        model.bias += 0.05 * (usage.mean() - usage).sign()
        model.usage.zero_()
    return weights(model)


@case()
def cache_in_a_buffer_grows_with_each_ranks_own_lengths(job):
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(len(WORDS), 8), nn.Linear(8, len(WORDS))
            self.register_buffer("waves", torch.zeros(0, 8), persistent=False)

        def forward(self, input_ids, labels):
            length = input_ids.shape[1] - 2 * job.rank
            if length > len(self.waves):
                self.waves = (torch.arange(length)[:, None] / torch.arange(1, 9)).sin()
            scores = self.head(self.embed(input_ids[:, :length]) + self.waves[:length])
            return {"loss": nn.functional.cross_entropy(scores.transpose(1, 2), labels[:, :length])}

    # DeepSpeed never broadcasts buffers, so its twin under DDP does not either.
    own = {"ddp_broadcast_buffers": False} if job.side == "ddp" else {"deepspeed": job.deepspeed()}
    model = Positioned()
    trained(model, arguments(**own))
    return weights(model)


@case(llama, bert)
def loaded_critic_trains_in_its_own_ddp_beside_the_prepared_model(job, path, critic_path):
    own = accelerator()
    model = load(path)
    model, optimizer = own.prepare(model, sgd(model))
    critic = nn.parallel.DistributedDataParallel(transformers.AutoModel.from_pretrained(critic_path))
    critics_optimizer = sgd(critic)
    for _ in range(3):
        steps(job, own, model, optimizer, causal, 1)
        critic(job.tokens()["input_ids"]).pooler_output.square().mean().backward()
        critics_optimizer.step()
        critics_optimizer.zero_grad()
    return weights(critic)


@case(llama, bert)
def loaders_worker_loads_a_scorer_of_its_own(job, path, scorer_path):
    class Scored(torch.utils.data.Dataset):
        scorer = None

        def __len__(self):
            return 32

        def __getitem__(self, at):
            self.scorer = self.scorer or transformers.AutoModel.from_pretrained(scorer_path)
            row = rows()[at]["input_ids"]
            with torch.no_grad():
                keep = self.scorer(row[None]).last_hidden_state[0, :, 0] > -1
            return {"input_ids": row, "labels": row.where(keep, -100)}

    args = arguments(dataloader_num_workers=1)
    model = load(path)
    trained(model, args, train_dataset=Scored())
    return weights(model)


@case(llama)
def head_initialised_again_by_ranks_with_their_own_seeds(job, path):
    args = arguments()
    torch.manual_seed(job.rank)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=3)
    model.score.weight.data.normal_(0, 0.1)
    trained(model, args, train_dataset=labelled())
    return weights(model)


@case(llama)
def base_reloaded_by_all_is_merged_by_the_first_rank(job, path):
    trained(lora(load(path))).save_model("adapter")
    dist.barrier()
    base = load(path)
    if job.rank == 0:
        peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("merged")
    return saved("merged/model.safetensors")


@case(llama)
def first_rank_reloads_the_result_after_the_process_group_has_ended(job, path):
    done = trained(load(path))
    done.save_model("final")
    done.accelerator.wait_for_everyone()
    done.accelerator.end_training()
    return logits(load("final")) if job.rank == 0 else {}


@case(llama)
def prepared_model_is_saved_through_module(job, path):
    own = accelerator()
    model = load(path)
    model, optimizer = own.prepare(model, sgd(model))
    steps(job, own, model, optimizer, causal)
    if own.is_main_process:
        model.module.save_pretrained("final")
    return saved("final/model.safetensors")


@case(llama)
def script_marks_its_arguments_as_deepspeeds(job, path):
    args = arguments(deepspeed=job.deepspeed())
    if args.deepspeed:
        args.distributed_state.distributed_type = accelerate.DistributedType.DEEPSPEED
    model = load(path)
    trained(model, args)
    return weights(model)


@case(llama)
def adapters_are_added_after_a_baseline_evaluation(job, path):
    args = arguments()
    model = load(path)
    baseline = trainer(model, args).evaluate()["eval_loss"]
    vars(model).pop("_is_accelerate_prepared", None)  # or Accelerate leaves out DDP, and the oracle is wrong
    model = lora(model)
    trained(model, args)
    return weights(model) | {"baseline": baseline}


@case(llama)
def adapter_is_merged_and_a_new_one_trained(job, path):
    args = arguments()
    model = lora(load(path))
    trained(model, args)
    model = lora(model.merge_and_unload())
    trained(model, args, train_dataset=rows(2))
    return weights(model)


@case(llama, tolerance=1e-2)
def trained_model_is_cast_to_bf16_and_saved(job, path):
    model = load(path)
    trained(model).accelerator.wait_for_everyone()
    model.to(torch.bfloat16).save_pretrained("final")
    return saved("final/model.safetensors")


@case(even_qwen3)
def autotp_loads_the_best_model_when_only_models_are_saved(job, path):
    args = with_tensor_parallelism(job, **BEST, save_only_model=True)
    trained(load(path), args, eval_dataset=rows()).save_model("final")
    return saved("final/model.safetensors")


@case(stages="03")
def wrapper_has_ddps_keys_and_shares_buffers_only_when_it_is_called(job):
    own = accelerator(gradient_accumulation_steps=2)
    inner = nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))
    inner.register_buffer("own", torch.zeros(1))
    inner._ddp_params_and_buffers_to_ignore = ["own"]
    model, optimizer = own.prepare(inner, sgd(inner))
    seen = {"is ddp": isinstance(model, nn.parallel.DistributedDataParallel)}
    for number in range(4):
        with own.accumulate(model):
            steps(job, own, model, optimizer, count=1)
        inner.own += job.rank
        seen[f"mean {number}"] = inner[1].running_mean.clone()
    with torch.no_grad():
        seen |= {"unwrapped": inner.eval()(torch.ones(1, 7)), "wrapped": model(torch.ones(1, 7))}
    return seen | copy.deepcopy(model.state_dict())


@case(llama)
def first_rank_alone_merges_the_trained_adapter_and_evaluates(job, path):
    model = lora(load(path))
    trained(model).accelerator.wait_for_everyone()
    found = {}
    if job.rank == 0:
        merged = model.merge_and_unload()
        merged.save_pretrained("merged")
        found = logits(merged)
    return saved("merged/model.safetensors") | found


@case()
def first_rank_swaps_in_an_average_to_evaluate_and_training_goes_on(job):
    own = accelerator()
    inner = mlp()
    average = copy.deepcopy(inner.state_dict())
    model, optimizer = own.prepare(inner, sgd(inner))
    seen = {}
    for number in range(2):
        steps(job, own, model, optimizer, count=2)
        if own.is_main_process:
            kept = [param.detach().clone() for param in inner.parameters()]
            inner.load_state_dict(average)
            seen[f"outputs {number}"] = outputs(inner)["outputs"]
            for param, values in zip(inner.parameters(), kept, strict=True):
                param.data.copy_(values)
    steps(job, own, model, optimizer)
    return seen | weights(model)


@case()
def all_ranks_cast_to_evaluate_and_cast_back(job):
    own = accelerator()
    model = mlp()
    model, optimizer = own.prepare(model, sgd(model))
    steps(job, own, model, optimizer)
    with torch.no_grad():
        seen = {"in fp64": own.unwrap_model(model).double()(torch.ones(1, 7).double())}
        for param in model.parameters():
            param.mul_(0.9)
    model.float()
    if job.side == "ddp":  # a cast takes DDP's hooks off the parameters, and the oracle would be wrong
        model = nn.parallel.DistributedDataParallel(model.module)
    steps(job, own, model, optimizer)
    return seen | weights(model)


@case(tied_llama)
def vocabulary_grows_with_each_ranks_seed_before_and_between_two_trainers(job, path):
    args = arguments()
    model = load(path)
    for more in (3, 5):
        torch.manual_seed(job.rank)
        model.resize_token_embeddings(len(WORDS) + more, mean_resizing=False)
        vars(model).pop("_is_accelerate_prepared", None)  # or Accelerate leaves out DDP, and the oracle is wrong
        trained(model, args)
    return weights(model)


@case(llama)
def first_rank_alone_edits_and_casts_a_loaded_model_before_training(job, path):
    args = arguments()
    model = load(path)
    if job.rank == 0:
        model.load_state_dict({"model.norm.weight": torch.full((16,), 0.5)}, strict=False)
        model.lm_head.double().float()
    with torch.no_grad():
        model.model.embed_tokens.weight[3] += 0.1 * (1 + job.rank)
    trained(model, args)
    return weights(model)


@case(tied_llama)
def loaded_model_is_saved_again_with_its_tied_weight_once(job, path):
    arguments()
    model = load(path)
    if job.rank == 0:
        load(path)  # alone, which must not turn sharding off
        model.save_pretrained("again")
    found = saved("again/model.safetensors")
    trained(load(path))
    return found


@case()
def model_from_a_config_has_the_first_ranks_seed(job):
    args = arguments()
    torch.manual_seed(job.rank)
    model = llama()
    trained(model, args)
    return weights(model)


@case(llama)
def subclass_resumes_with_a_fresh_optimizer(job, path):
    class Fresh(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    trained(load(path), arguments(save_strategy="steps", save_steps=3))
    dist.barrier()
    model = load(path)
    Fresh(model, arguments(max_steps=5), train_dataset=rows()).train("out/checkpoint-3")
    return weights(model)


@case(llama)
def trainer_is_run_twice_and_its_model_frozen_in_part_between(job, path):
    model = load(path)
    done = trained(model)
    done.train()
    model.lm_head = copy.deepcopy(model.lm_head)
    model.model.layers[0].requires_grad_(False)
    vars(model).pop("_is_accelerate_prepared", None)
    trained(model)
    return weights(model)
