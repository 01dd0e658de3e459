"""The `finetune` command: one thin module for each subcommand, with slow imports left until it runs."""
