"""What the tests of the vLLM and SGLang plugins share."""
