"""What the plugins for vLLM and SGLang share: a Comm for a group, and the sizes that it takes."""
