import os
import sys

# Each step is forked from this process, which therefore may count the cards but not start CUDA.
os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_OFFLINE": "1"}
try:
    from benchmarks.check_gpu.run import main
except ModuleNotFoundError as error:
    sys.exit(f"{error.name} is not installed for {sys.executable}. Run `make install`, or `pip install .`.")

sys.exit(main())
