"""Triton kernels. Each public function has the signature of its plain torch twin. Only this package imports Triton."""
