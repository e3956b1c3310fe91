"""8 bits on a CPU, beside llama.cpp and CTranslate2."""
