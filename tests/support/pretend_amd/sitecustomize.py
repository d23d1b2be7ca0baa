"""A stand-in for Ray's binding to AMD's library, so that real Ray hands out masks as it would for eight GPUs."""

import sys
from types import ModuleType

binding = ModuleType("ray._private.thirdparty.pyamdsmi")
binding.smi_initialize = binding.smi_shutdown = lambda: None
binding.smi_get_device_count = lambda: 8
sys.modules[binding.__name__] = binding
