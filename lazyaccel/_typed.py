"""The public names as type checkers and editors see them. Nothing imports it at run time."""

from ._backends.base import Backend as Backend
from ._backends.registry import backends as backends, register as register
from ._defer.copies import ask as ask
from ._detect import (
    builds as builds,
    current as current,
    device_count as device_count,
    device_type as device_type,
    devices as devices,
    dist_backend as dist_backend,
    free_memory as free_memory,
    is_available as is_available,
    is_built as is_built,
    probe as probe,
    refresh as refresh,
)
from ._errors import (
    AlreadyInitializedError as AlreadyInitializedError,
    ForbiddenInitError as ForbiddenInitError,
    InitCallbackError as InitCallbackError,
    InitError as InitError,
    LazyAccelError as LazyAccelError,
    NoAcceleratorError as NoAcceleratorError,
    PoisonedForkError as PoisonedForkError,
    UnsafeForkError as UnsafeForkError,
    UnsafeForkWarning as UnsafeForkWarning,
)
from ._fork.init import init as init, on_init as on_init
from ._fork.policy import (
    fork_hazards as fork_hazards,
    in_bad_fork as in_bad_fork,
    is_fork_safe as is_fork_safe,
    is_initialized as is_initialized,
    on_unsafe_fork as on_unsafe_fork,
    require_fork_safe as require_fork_safe,
)
from ._fork.start_method import safe_start_method as safe_start_method
from ._host import files as files
from ._host.process import Process as Process
from ._records import (
    Build as Build,
    Device as Device,
    Hazard as Hazard,
    Inventory as Inventory,
    Probe as Probe,
    Sign as Sign,
)
from ._tools.culprits.watch import forbid_init as forbid_init, watch as watch
from ._tools.vendors import BackendTools as BackendTools, Finding as Finding, Trap as Trap
from ._workers.claims import claim as claim
from ._workers.context import get_context as get_context
from ._workers.cure import defer as defer
from ._workers.launch import pin as pin, worker_env as worker_env
from ._workers.masks import mask_for as mask_for
from ._workers.pool import Pool as Pool
from ._workers.ranks import local_rank as local_rank
