"""`python -m vlm_lens`, which is how `accelerate launch -m` starts a command."""

from vlm_lens.cli import main

if __name__ == "__main__":
    main()
