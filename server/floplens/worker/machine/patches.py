"""Every patch of torch and of other libraries, with its reason.

A patch acts only on a thread that is in a simulation. A worker's process is ours alone, so there those of
`OFFLINE`, `FILES` and `EAGER` also act while a library is being imported.
"""

import concurrent.futures.thread  # noqa: F401
import multiprocessing.pool  # noqa: F401  (a patch reaches only what has been imported)
from contextlib import nullcontext

import torch.utils._device
import torch.utils.checkpoint
import torch.utils.model_zoo  # noqa: F401

from floplens.worker.machine import (
    attention,
    autocast,
    compiling,
    cuda,
    devices,
    files,
    groups,
    handles,
    kernels,
    large_groups,
    modes,
    offline,
    pretrained,
    threads,
    triton,
    watching,
    wrappers,
)
from floplens.worker.machine.files import CHANGE, LOOK, READ, REPLACE, naming
from floplens.worker.machine.patching import Patch, returning
from floplens.worker.machine.stand_ins import deepspeed
from floplens.worker.tracing import initialisers, quantised

_CUDA = "torch.cuda torch.cuda.memory torch.accelerator torch.accelerator.memory"
_GROUPS = """torch.distributed torch.distributed.distributed_c10d torch.distributed.device_mesh
    torch.nn.parallel.distributed torch.distributed.fsdp._init_utils"""
_C10D = "torch._C:_distributed_c10d"
_SDPA = "torch.backends.cuda torch.nested._internal.sdpa torch.nn.attention.bias"
_OBSERVERS = "torch.ao.quantization.observer"
_OS = "os pathlib:_normal_accessor"
"""In Python 3.10, pathlib has its own references."""
_FLEX = "torch.nn.attention.flex_attention"
_LEGACY = " ".join(
    f"{name}Tensor" for name in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
)
_NOTHING = returning(None)

# fmt: off
GPU = [
    Patch("torch.cuda torch.backends.cudnn", "is_available", cuda.is_available,
          "The target has a GPU, or none"),
    Patch("torch.cuda", "device_count", cuda.device_count, "So many as its node has"),
    Patch("torch.accelerator", "current_accelerator", cuda.accelerator, "The accelerator is CUDA"),
    Patch("torch._C", "_get_accelerator", cuda.accelerator_or_cpu, "FSDP asks this way"),
    Patch(_CUDA, """current_device current_device_index current_device_idx _exchange_device
          _maybe_exchange_device""", cuda.current_device, "It is the rank's own"),
    Patch("torch.cuda", "get_device_properties", cuda.properties, "Name and capability follow from these"),
    Patch("torch.cuda", "is_bf16_supported", cuda.has_bfloat16, "Autocast asks, whatever the code was told"),
    Patch("torch.cuda.amp.common", "amp_definitely_not_available", cuda.lacks_autocast, "Likewise"),
    Patch(_CUDA, "memory_stats", cuda.memory_stats, "`memory_allocated` and its kin follow from these"),
    Patch(_CUDA, "reset_peak_memory_stats", cuda.reset_peak, "Likewise"),
    Patch(_CUDA, "empty_cache", cuda.empty_cache, "It bears on the reserved memory"),
    Patch("torch.cuda.memory", "_set_allocator_settings", cuda.set_allocator, "Likewise"),
    Patch(_CUDA, "mem_get_info get_memory_info", cuda.free_and_total, "They ask the driver"),
    Patch(_CUDA, """_lazy_init set_device set_device_index set_device_idx
          reset_accumulated_memory_stats set_per_process_memory_fraction
          manual_seed manual_seed_all set_rng_state set_rng_state_all device_index.__enter__
          device_index.__exit__""", _NOTHING, "They would wake the driver, and change no figure"),
    Patch("torch.cuda", "is_current_stream_capturing", returning(False), "Likewise"),
    Patch("torch.cuda.memory torch.cuda.profiler", "_record_memory_history _dump_snapshot start stop",
          _NOTHING, "Likewise"),
    Patch("torch.cuda", "utilization memory_usage temperature power_draw clock_rate", returning(0),
          "They read sensors, for logs"),
    Patch("torch.cuda", "device_memory_used", cuda.used_bytes, "It asks the driver"),
    Patch(_CUDA, "get_per_process_memory_fraction", returning(1.0), "Likewise"),
    Patch("torch.cuda", "initial_seed", cuda.initial_seed, "Likewise"),
    Patch("torch.cuda", "CUDAGraph", returning(cuda.Graph()), "A capture needs the driver"),
    Patch("torch.cuda", "graph", returning(nullcontext()), "Likewise"),
    Patch("torch.cuda", "make_graphed_callables", cuda.ungraphed, "Likewise"),
    Patch("torch.cuda.nvtx", "range_push range_pop mark", _NOTHING, "Only a build for CUDA has them"),
    Patch("torch.cuda", "get_rng_state", cuda.philox_state, "Checkpoints and DTensor ask for it"),
    Patch("torch", "Generator", cuda.generator, "One for CUDA would wake the driver"),
    Patch("torch torch.cuda", "Stream", cuda.new_stream, "Streams and their waits are events of the run"),
    Patch("torch torch.cuda", "Event", cuda.new_event, "Likewise"),
    Patch(_CUDA, "current_stream", cuda.current_stream, "Likewise"),
    Patch(_CUDA, "default_stream", cuda.default_stream, "Likewise"),
    Patch(_CUDA, "set_stream", cuda.set_stream, "Likewise"),
    Patch(_CUDA, "stream", cuda.stream_region, "Likewise"),
    Patch(_CUDA, "synchronize", cuda.synchronize, "Likewise"),
    Patch("torch", "Tensor.record_stream", _NOTHING, "FSDP calls it with all modes off"),
    Patch("torch.cuda", _LEGACY, devices.legacy_tensor, "No function mode sees the legacy constructors"),
    Patch("torch", "set_default_tensor_type", devices.default_tensor_type, "It names a device too"),
]
"""The target's GPU, or its lack of one."""

TRACING = [
    Patch("torch.backends.mps torch.mps torch.xpu", "is_available", returning(False),
          "The target is not here"),
    Patch("torch.nn", "Module._call_impl", watching.call_layer, "A hook would change the layer"),
    Patch("torch.nn", "Module.__init__", watching.build_layer,
          "A layer's figures go on the line that builds it"),
    Patch("torch.utils.checkpoint", "_CheckpointFrame.__init__ CheckpointFunction.forward",
          watching.checkpoint, "A recomputation belongs to the layer and line of its first run"),
    Patch("torch.utils._device", "DeviceContext.__enter__", devices.enter_default_device,
          "Its mode would put a device into calls after ours has seen them"),
    Patch("torch.utils._device", "DeviceContext.__exit__", devices.leave_default_device, "Likewise"),
    Patch("torch", "get_default_device", devices.default_device, "It looks for that mode"),
    Patch("torch", "Tensor._make_wrapper_subclass", devices.wrapper_subclass,
          "No function mode sees its device"),
    Patch("torch.distributed.tensor._op_schema", "_rebuild_tensor_from_dtensor_meta",
          devices.shape_of_dtensor, "Nor this one, and a fake tensor on CUDA would wake the driver"),
    Patch("torch", "UntypedStorage.resize_", devices.resize_storage, "FSDP frees and regrows storages"),
    Patch("torch", "UntypedStorage.size UntypedStorage.nbytes", devices.storage_size,
          "It then asks for their sizes"),
    Patch("torch._C", "_group_tensors_by_device_and_dtype", devices.grouped,
          "Fused optimizers go by its devices"),
    Patch(_C10D, "Reducer.__init__ Reducer._rebuild_buckets", devices.beside_weights,
          "It makes DDP's buckets"),
    Patch("bitsandbytes.functional", "get_paged", devices.paged_tensor, "It asks the driver"),
    Patch("bitsandbytes.functional", "fill prefetch_tensor", _NOTHING, "So do these, for paged tensors"),
    Patch("torch.autograd", "_engine_run_backward", modes.in_users_code, "Hooks in backward ask for devices"),
    Patch("torch._C._autograd", "_push_saved_tensors_default_hooks", modes.saved_tensor_hooks,
          "So do those that offload activations"),
    Patch("torch.overrides torch.nn.functional", "handle_torch_function", modes.straight_to_our_mode,
          "Speed"),
    Patch("torch.export", "export", modes.for_real, "It traces with modes of its own"),
    Patch("torch", "set_autocast_enabled", kernels.switch_autocast, "CUDA's rules skip CPU tensors"),
    Patch("torch", "clear_autocast_cache", autocast.clear_cache,
          "Our rules keep their own copies of weights"),
    Patch(_SDPA, "can_use_flash_attention", attention.asked(attention.FLASH),
          "Jagged attention picks by these"),
    Patch(_SDPA, "can_use_efficient_attention", attention.asked(attention.EFFICIENT), "Likewise"),
    Patch(_SDPA, "can_use_cudnn_attention", attention.asked(attention.CUDNN), "Likewise"),
    Patch(_FLEX, "_validate_device", _NOTHING, "On a CPU it refuses to train"),
    Patch("torch.nn", "RNNBase.flatten_parameters", _NOTHING, "It calls cuDNN"),
    Patch("torch.nn.init", "_no_grad_normal_ _no_grad_uniform_ _no_grad_trunc_normal_",
          initialisers.random_fill, "Weights have no values, and the truncated one would loop on them"),
    Patch("torch.nn.init", "constant_ _no_grad_fill_ _no_grad_zero_", initialisers.constant_fill, "Speed"),
    Patch("torch.nn.modules", "Linear.reset_parameters conv._ConvNd.reset_parameters",
          initialisers.skip_reset, "Speed"),
    Patch("torch.nn.modules", "Linear.__init__", initialisers.build_linear, "Speed"),
    Patch("torch.nn.modules", "batchnorm._NormBase.__init__", initialisers.build_for_real, "Speed"),
    Patch(_OBSERVERS, "HistogramObserver.forward", quantised.skip_calibration,
          "Its search for a range would take 100,000 turns on assumed values"),
    Patch(_OBSERVERS, "UniformQuantizationObserverBase._calculate_qparams", quantised.unit_scales,
          "Scales change no figure, but must not be zero"),
    Patch("torch torch.random", "manual_seed", cuda.seed,
          "The process's generator may be in use on another thread"),
    Patch("torch torch.random", "get_rng_state", cuda.rng_state, "Likewise"),
    Patch("torch torch.random", "set_rng_state", _NOTHING, "Likewise"),
    Patch("deepspeed.ops.op_builder.builder", "OpBuilder.load", deepspeed.load, "It would compile them"),
    Patch("triton.runtime.jit", "JITFunction.run", triton.launch, "A launch is a row"),
    Patch("triton.runtime.autotuner", "Autotuner.run", triton.first_configuration, "It would time kernels"),
    Patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", threads.submit_here,
          "Modes belong to a thread"),
    Patch("threading", "Thread.start", threads.start_and_wait, "Likewise"),
    Patch("multiprocessing.pool", "ThreadPool._map_async ThreadPool.apply_async ThreadPool.imap "
          "ThreadPool.imap_unordered", threads.hand_to_pool, "Its threads are already running"),
]
"""Counting."""

EAGER = [
    Patch("torch", "compile", compiling.compile_anything, "Everything runs as eager code"),
    Patch("torch._dynamo.eval_frame", "_callback_from_stance", _NOTHING,
          "So does what was compiled beforehand"),
    Patch(f"{_FLEX} torch._higher_order_ops.utils", "setup_compilation_env", wrappers.no_backend,
          "With nothing compiled, it has nothing to set up"),
    Patch("torch.jit", "script", wrappers.script_nothing, "TorchScript hides layers and lines"),
    Patch("torch.jit", "script_method trace freeze", wrappers.unchanged, "Likewise"),
    Patch("torch.nn.parallel", "data_parallel", wrappers.data_parallel, "It scatters to real GPUs"),
    Patch("torch.nn", "DataParallel.__init__", wrappers.wrap, "Likewise"),
    Patch("torch.nn", "DataParallel.forward", wrappers.call_wrapped, "Likewise"),
]
"""Compilers, and wrappers for several GPUs in one process."""

GROUPS = [
    Patch(_GROUPS, "init_process_group", groups.init_process_group, "torch's fake group needs no peers"),
    Patch(_GROUPS, "_get_default_group", groups.default_group, "The script that starts it does not run"),
    Patch(_GROUPS, "new_group", groups.new_group, "Its backend must be the fake one too"),
    Patch("torch.distributed", "get_backend", groups.backend, "Pipelines, for one, refuse the fake one"),
    Patch("torch.distributed", "is_nccl_available", groups.has_nccl, "This build of torch may lack it"),
    Patch(_GROUPS, "init_device_mesh", groups.device_mesh, "It may be all that gives the number of ranks"),
    Patch("torch.distributed.device_mesh", "DeviceMesh.__init__", groups.build_mesh,
          "DTensor's caches would hand out an equal mesh of an earlier try, whose groups are gone"),
    Patch("torch.distributed.fsdp._fully_shard._fsdp_param", "_chunk_with_empty", large_groups.chunks,
          "It would make a view of each weight for every rank"),
    Patch("torch.distributed.fsdp._flat_param", "FlatParamHandle._get_unpadded_shard",
          large_groups.flat_shard, "Likewise"),
    Patch("torch.distributed.device_mesh", "DeviceMesh.__getitem__ DeviceMesh._concatenate",
          large_groups.known_mesh, "FSDP would make a new mesh for each weight"),
    Patch("torch.distributed.tensor._sharding_prop", "_propagate_use_strided_shard_flag",
          large_groups.strided_shards, "Speed"),
    Patch(_C10D, "Work.wait", handles.wait, "Where the code waits decides what overlaps"),
    Patch(_C10D, "Work.get_future", handles.future, "Likewise"),
    Patch(_C10D, "ProcessGroup._start_coalescing", handles.start_batch, "One handle then stands for several"),
    Patch(_C10D, "ProcessGroup._end_coalescing", handles.end_batch, "Likewise"),
]
"""Other processes."""

UNWRAPPED = [
    Patch("torch.nn.parallel", "DistributedDataParallel.__init__", wrappers.wrap, "There is one device"),
    Patch("torch.nn.parallel", "DistributedDataParallel.forward", wrappers.call_wrapped, "Likewise"),
    Patch("torch.distributed.fsdp", "FullyShardedDataParallel fully_shard", wrappers.unsharded, "Likewise"),
]
"""Where tensors are real."""

GUEST = [
    Patch("importlib._bootstrap", "_find_and_load", modes.importing, "A module outlives the simulation"),
    Patch("torch.distributed.device_mesh", "DeviceMesh.device_type", groups.device_type,
          "A mesh goes to the target with its model"),
]
"""In the user's own process."""

OFFLINE = [
    Patch("torch.nn", "Module.load_state_dict", offline.load_nothing, "Weights' values change no figure"),
    Patch("torch", "load", offline.shapes_of_checkpoint, "A checkpoint may be absent, or huge"),
    Patch("torch.hub", "load", offline.from_hub, "torchvision's models need no download"),
    Patch("torch.hub torch.utils.model_zoo", "load_state_dict_from_url load_url", offline.no_weights,
          "Nothing is downloaded"),
    Patch("timm.models._builder timm.models._factory", "load_pretrained load_checkpoint", offline.no_weights,
          "Likewise"),
    Patch("safetensors.torch", "load_file", offline.no_weights, "Likewise"),
    Patch("transformers.modeling_utils", "PreTrainedModel.from_pretrained", pretrained.from_config,
          "Likewise"),
    Patch("transformers.configuration_utils",
          "PreTrainedConfig.get_config_dict PretrainedConfig.get_config_dict",
          pretrained.cached_config, "Likewise"),
    Patch("transformers.modeling_utils", "PreTrainedModel._check_and_adjust_attn_implementation",
          pretrained.without_flash_attn, "It would look for flash_attn, or download a kernel"),
    Patch("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", pretrained.diffusion_model,
          "Nothing is downloaded"),
    Patch("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.download", pretrained.cached_pipeline,
          "Likewise"),
    Patch("peft.utils.save_and_load", "load_peft_weights", offline.no_weights, "Likewise"),
    Patch("argparse", "ArgumentParser.parse_known_args", offline.default_arguments,
          "There is no command line"),
    Patch("multiprocessing.util", "spawnv_passfds", offline.audited_spawn,
          "It starts a program past the guard"),
]
"""Weights, downloads and command lines. Only a worker has these."""

FILES = [
    Patch("builtins io pathlib:_normal_accessor", "open", naming("file", files.by_mode),
          "Changes go to scratch, and reads are noted"),
    Patch("os", "open", naming("path", files.by_flags), "Likewise"),
    Patch(_OS, "stat lstat access chdir statvfs", naming("path", LOOK), "Likewise"),
    Patch("ntpath", "exists lexists isfile isdir", naming("path", LOOK), "On Windows they skip `stat`"),
    Patch("_winapi", "CopyFile2", files.copy_in_python, "There `shutil.copy2` opens no file in Python"),
    Patch(_OS, "listdir", files.list_folder, "A folder shows the changes"),
    Patch(_OS, "scandir", files.scan_folder, "Likewise"),
    Patch(_OS, "mkdir", files.make_folder, "Changes go to scratch"),
    Patch(_OS, "remove unlink rmdir", files.remove, "Likewise"),
    Patch("shutil", "rmtree", files.remove_tree, "Likewise"),
    Patch(_OS, "rename replace", files.rename, "Likewise"),
    Patch(_OS, "link", files.link, "Likewise"),
    Patch(_OS, "chmod utime truncate setxattr", naming("path", CHANGE), "Likewise"),
    Patch(_OS, "symlink", naming("dst", REPLACE, 1), "Likewise"),
    Patch("torch torch.jit", "save", offline.keep_in_memory, "Weights have no values to write"),
    Patch("safetensors.torch", "save_file", offline.keep_in_memory, "Likewise"),
    Patch("safetensors.numpy", "save_file", naming("filename", REPLACE, 1), "It writes from native code"),
    Patch("torch", "from_file UntypedStorage.from_file", naming("filename", files.by_sharing), "Likewise"),
    Patch("sqlite3 sqlite3.dbapi2", "connect", files.sqlite_database, "Likewise"),
    Patch("filelock", "BaseFileLock.__init__", files.file_lock, "On Windows it does likewise"),
    Patch("lmdb", "open Environment", files.lmdb_environment, "It writes from native code"),
    Patch("h5py", "File.__init__", naming("name", files.by_mode, 1), "Likewise"),
    Patch("tokenizers", "Tokenizer.save", naming("path", REPLACE, 1), "Likewise"),
    Patch("tokenizers", "Tokenizer.from_file", naming("path", READ), "It reads that back"),
    Patch("pyarrow", "OSFile memory_map", naming("path", files.by_mode), "It writes from native code"),
    Patch("pyarrow", "output_stream create_memory_map", naming("source", REPLACE), "Likewise"),
    Patch("pyarrow.ipc", "RecordBatchFileWriter.__init__ RecordBatchStreamWriter.__init__",
          naming("sink", REPLACE, 1), "Likewise"),
    Patch("pyarrow.parquet", "ParquetWriter.__init__", naming("where", REPLACE, 1), "Likewise"),
    Patch("pyarrow.feather pyarrow.csv", "write_feather write_csv", naming("dest", REPLACE, 1), "Likewise"),
    Patch("pyarrow.parquet pyarrow.feather pyarrow.csv", "read_table read_csv", naming("source", READ),
          "It reads that back"),
    Patch("cv2", "imwrite", naming("filename", REPLACE), "It writes from native code"),
]
"""The disk. Only a worker has these."""
# fmt: on
