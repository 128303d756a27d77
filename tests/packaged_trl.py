"""TRL comes only from PyPI, so `tools/try-stack` runs this, and `./run test` does not."""


def test_the_sft_trainer_with_its_defaults_gives_a_trained_model(xkernel):
    xkernel.ok("""
        import torch
        from datasets import Dataset
        from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
        from trl import SFTConfig, SFTTrainer
        torch.manual_seed(0)
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2))
        dataset = Dataset.from_dict({"text": ["purple otters juggle at dawn"] * 32})
        tokens = tokenizer(dataset[0]["text"], return_tensors="pt").input_ids
        before = model.eval()(tokens, labels=tokens).loss.item()
    """)
    # Without a GPU, transformers allows bf16 only if it is told to use the CPU.
    xkernel.ok("""
        %%distributed nprocs=2 gpus=none pull=model
        trainer = SFTTrainer(model, SFTConfig(use_cpu=True), train_dataset=dataset, processing_class=tokenizer)
        assert trainer.args.bf16 and trainer.args.world_size == 2
        trainer.train();
    """)
    assert xkernel.value("model.eval()(tokens, labels=tokens).loss.item() < before")
    assert xkernel.value("model.generate(tokens, max_new_tokens=2, min_new_tokens=2).numel() - tokens.numel()") == 2
