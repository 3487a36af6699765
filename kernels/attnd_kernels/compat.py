"""The released names of this package that have since moved or changed."""

from attnd_kernels.import_aliases import Moved

_GPU, _HOPPER = "attnd_kernels.backends.gpu", "attnd_kernels.backends.hopper"

MOVED: dict[str, Moved] = {
    "attnd_kernels.functional": Moved("attnd_kernels.eager", "attnd_kernels.mask_tensors"),
    "attnd_kernels.backends.decode.append": Moved("attnd_kernels.append_kernel", SHARES="LONG_RUN_PROGRAMS"),
    "attnd_kernels.backends.decode.kernel": Moved("attnd_kernels.backends.decode.partials"),
    "attnd_kernels.backends.decode.steps": Moved("attnd_kernels.decode_steps"),
    "attnd_kernels.backends.portable.tiles": Moved(
        interior="unmasked_keys",
        change="apply_softcap_and_bias",
        hide_edges="apply_range_mask",
        weigh="online_softmax",
        add_values="accumulate_pv",
    ),
    f"{_GPU}.backend": Moved(INTERPRETER_LANES="INTERPRETER_SMS"),
    f"{_GPU}.mask_tiles": Moved(MIXED="PARTIAL"),
    f"{_GPU}.scores": Moved(
        HIDDEN="NEG_INF",
        hide_masked="apply_mask_values",
        read_ending="read_epilogue_args",
        finish="finalize_softmax",
    ),
    f"{_GPU}.sequences": Moved(
        is_short="uses_split_kv", SHORT_ROWS="SPLIT_KV_MAX_ROWS", LONG_KEYS="SPLIT_KV_MIN_KEYS"
    ),
    f"{_GPU}.staging": Moved(Reusable="Ring", for_one_launch="ring_for"),
    f"{_GPU}.work": Moved(
        Walk="KeyTiles", plan_walk="find_key_tiles", whole_walk="all_key_tiles", share_walk="split_key_tiles"
    ),
    f"{_HOPPER}.compute": Moved(
        f"{_HOPPER}.mainloop", compute="consume", Place="Progress", Running="InFlight"
    ),
    f"{_HOPPER}.copy_engine": Moved(f"{_HOPPER}.tma"),
    f"{_HOPPER}.layouts": Moved(beside="as_column"),
    f"{_HOPPER}.loaders": Moved(f"{_HOPPER}.producers", NOTICE="LOOKAHEAD"),
    f"{_HOPPER}.ptx": Moved(
        let_next_kernel_start="launch_dependents",
        in_any_row="warp_any",
        here="compute_here",
        meet="barrier_sync",
        signal="barrier_arrive",
        signal_at_once="barrier_arrive_now",
        copy_here="copy_registers",
    ),
    f"{_HOPPER}.results": Moved(f"{_HOPPER}.epilogue"),
    f"{_HOPPER}.rings": Moved(
        f"{_HOPPER}.pipeline",
        Ring="Pipeline",
        Shared="SharedStorage",
        tile_ring="tile_pipeline",
        slot_of="stage_of",
        await_full="consumer_wait",
        await_empty="producer_acquire",
        release="consumer_release",
    ),
    f"{_HOPPER}.scores": Moved(on_edge="needs_range_mask", hide="apply_masks"),
    f"{_HOPPER}.softmax": Moved(
        Softmax="SoftmaxState",
        begin="initial_state",
        weigh_with_care="update_with_rescale",
        weigh_in_hope="update_with_stale_max",
        conclude="finalize",
        HEAVIEST_FLOAT16="MAX_WEIGHT_FLOAT16",
        HEAVIEST_BFLOAT16="MAX_WEIGHT_BFLOAT16",
    ),
    f"{_HOPPER}.tasks": Moved(
        f"{_HOPPER}.tile_scheduler",
        Task="WorkTile",
        task_ring="work_tile_pipeline",
        await_task="wait_work_tile",
        read_task="read_work_tile",
    ),
    f"{_HOPPER}.tuning": Moved(SHORT_BYTES="SPLIT_KV_BYTES"),
}
