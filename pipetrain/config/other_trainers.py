"""How to say here what transformers, DeepSpeed, torchtitan, Megatron, Lightning or axolotl has a key for."""

_ADVICE = {
    "gradient_accumulation_steps gradient_accumulation grad_accum_steps accumulate_grad_batches num_microbatches "
    "n_microbatches": "Set train.batch_size to the samples in a whole step, and train.microbatch_size to those in one "
    "forward pass. The number of accumulation steps follows from them and mesh.dp.",
    "per_device_train_batch_size per_gpu_train_batch_size train_micro_batch_size_per_gpu micro_batch_size "
    "pipeline_parallel_microbatch_size": "Set train.microbatch_size. train.batch_size is a whole step's samples.",
    "train_batch_size global_batch_size local_batch_size": "Set train.batch_size, a step's samples on all replicas.",
    "per_device_eval_batch_size eval_batch_size": "Evaluation uses train.microbatch_size.",
    "learning_rate max_lr": "Set optim.lr.",
    "adam_beta1 adam_beta2 beta1 beta2": "Set optim.betas, such as [0.9,0.95].",
    "adam_epsilon adam_eps": "Set optim.eps.",
    "optimizer": "Choose optim=adamw or optim=sgd, or name a class in optim._target_.",
    "lr_scheduler_type lr_scheduler scheduler lr_decay_style decay_type": "Choose one, such as lr_schedule=cosine.",
    "lr_warmup_fraction": "Set lr_schedule.warmup_ratio.",
    "lr_warmup_iters num_warmup_steps warmup_num_steps": "Set lr_schedule.warmup_steps.",
    "lr_decay_iters total_num_steps": "Set lr_schedule.total_steps.",
    "max_steps max_iters train_iters num_training_steps": "Set train.steps.",
    "num_train_epochs num_epochs max_epochs": "Set train.epochs.",
    "max_grad_norm max_norm gradient_clipping gradient_clip_val clip_grad grad_clip": "Set train.clip_norm.",
    "gradient_checkpointing activation_checkpointing activation_checkpoint recompute_activations "
    "recompute_granularity": "Set pipeline.recompute to full or selective.",
    "bf16 bfloat16": "Choose amp=bf16.",
    "fp16 float16": "Choose amp=fp16.",
    "precision mixed_precision mixed_precision_param torch_dtype model.dtype training.dtype": "Choose amp=bf16, "
    "amp=fp16 or amp=fp32.",
    "loss_scale initial_loss_scale initial_scale_power": "Choose amp=fp16, and set amp.init_scale.",
    "pipeline_parallel_degree pipeline_model_parallel_size pipeline_parallel_size num_stages stages": "Set mesh.pp.",
    "tensor_parallel_degree tensor_model_parallel_size tensor_parallel_size tp_size": "Set mesh.tp.",
    "data_parallel_degree data_parallel_replicate_degree data_parallel_size": "Set mesh.dp.",
    "zero_optimization zero_stage fsdp fsdp_config data_parallel_shard_degree use_distributed_optimizer": "Set mesh.dp "
    "to the number of replicas, and mesh.zero to the ZeRO stage.",
    "gpus num_gpus nproc_per_node world_size strategy": "Set hardware.devices and mesh=search, or set "
    "mesh.pp, mesh.dp and mesh.tp.",
    "pipeline_parallel_schedule": "Set pipeline.schedule.",
    "num_layers_per_virtual_pipeline_stage virtual_pipeline_model_parallel_size": "Set pipeline.schedule=interleaved, "
    "and pipeline.chunks to the stages per rank.",
    "num_nodes nnodes": "Set launch.nodes.",
    "accelerator use_cpu no_cuda": "Set launch.device.",
    "torch_compile": "Set compile.enabled=true.",
    "model_name_or_path model_name base_model pretrained_model_name_or_path": "Set model.name.",
    "model_revision revision_of_model": "Set model.revision.",
    "lora_model_dir adapter_name_or_path": "Name the adapter's folder in model.name or train.init_from.",
    "peft_use_dora dora": "Set model.lora.use_dora=true.",
    "peft_use_rslora rslora": "Set model.lora.use_rslora=true.",
    "lora_modules_to_save additional_target": "Set model.lora.modules_to_save.",
    "tokenizer_name tokenizer_path tokenizer_type": "Set data.tokenizer.",
    "lora_r lora_rank r adapter use_peft": "Set model.lora.rank.",
    "load_in_4bit load_in_8bit quantization_config quantization quantization_bit": "Set model.quantize=nf4.",
    "opt_level fp16_opt_level": "Set amp.level.",
    "allow_tf32": "Set amp.tf32=true.",
    "lora_alpha": "Set model.lora.alpha.",
    "lora_dropout": "Set model.lora.dropout.",
    "lora_target_modules target_modules": "Set model.lora.targets.",
    "dataset datasets dataset_name dataset_path data_path train_file": "Set data.path, or data.train._target_.",
    "max_seq_length max_length max_seq_len sequence_len seq_length block_size": "Set data.seq_len.",
    "val_set_size validation_split_percentage": "Set data.eval_fraction, a share between 0 and 1.",
    "dataloader_num_workers num_workers": "Each rank loads ahead in one worker, unless data.prefetch=false.",
    "eval_steps eval_interval eval_strategy evaluation_strategy val_check_interval": "Set train.eval_every, in steps.",
    "save_steps save_interval save_strategy interval every_n_train_steps": "Set checkpoint.every, in steps.",
    "save_total_limit save_top_k keep_latest_k": "Set checkpoint.keep.",
    "resume_from_checkpoint ckpt_path": "Set checkpoint.resume.",
    "output_dir dump_folder default_root_dir logging_dir": "Set hydra.run.dir.",
    "logging_steps log_interval log_freq log_every_n_steps steps_per_print": "Every step is logged in metrics.jsonl.",
    "report_to logger enable_tensorboard use_tensorboard": "Set log.tensorboard, log.wandb, log.mlflow or log.loggers.",
    "use_wandb enable_wandb wandb_project run_name": "Set log.wandb to true, or to the tracker's settings.",
    "compute_metrics": "Set log.metrics.",
    "metric_for_best_model load_best_model_at_end monitor": "Set checkpoint.best to a metric, such as eval_loss.",
    "greater_is_better": "Set checkpoint.best_mode to max or min.",
    "early_stopping early_stopping_patience": "Set train.patience, in evaluations.",
    "max_shard_size": "Set export.shard_gb.",
    "param_groups parameter_groups": "Set train.groups.",
}


def advice_for(key: str) -> str:
    """Whichever section the key was typed in, or as a flag. Empty for a key that is not known from elsewhere."""
    name = key.rpartition(".")[2].strip("-").replace("-", "_").lower()
    return next((advice for names, advice in _ADVICE.items() if {name, key} & set(names.split())), "")
