"""Old import paths of the server's processes."""

import re

from attnd_kernels.import_aliases import Moved

# Under `attnd`: a released module, then the modules that now hold its names, then each `old=new` name.
_TABLE = """
server                supervisor.main
workers               supervisor.workers Worker=WorkerProcess Workers=WorkerManager
series                metrics.shared_series
refusals              refused=to_service_error
logs                  UnhurriedHandler=NonBlockingHandler
api.accept            api.http.negotiation
api.attention         api.routes.attention
api.merge             api.routes.attention
api.body              api.http.body declared_size=content_length
api.caches            api.routes.caches create=create_cache describe=describe_cache delete=delete_cache
                      fork=fork_cache truncate=truncate_cache hand_over=respond_created
api.codec_pool        offload.pool Codec=OffloadProcess CodecPool=OffloadPool Lender=PoolProxy
api.codec_process     offload.main
api.codecs            offload.client Codec=OffloadSession Codecs=OffloadClient
api.computing         api.pipeline ComputingEndpoint=TensorEndpoint Request=Received
api.connection        api.http.connection
api.contents          parsing.body Contents=ParsedBody Slow=NeedsOffload Source=BodySource
api.decode            parsing.requests parsing.body Slow=NeedsOffload Decoded=ParsedRequest
                      decode_quickly=parse_inline decode_slowly=parse_offloaded attention_of=attention_request
api.encode            parsing.response Answer=TensorResponse Layout=ResponseLayout Outputs=ResponseBuffer
                      write_json=write_text
api.exchange          api.routes.dependencies Exchange=EngineSession read_fields=parse_fields
api.flow              api.http.protocol Flow=PipelineFlowControl
api.gateway           api.middleware Gateway=RequestMiddleware
api.intake            api.pipeline take_in=parse_body
api.journal           api.middleware Journal=AccessLog
api.linger            api.http.slow_clients
api.messages          ipc.control offload.client Welcome=WorkerConfig Finish=Shutdown Borrow=Acquire
                      Return=Release Outcome=Result
api.moving            api.routes.cache_transfer
api.oip.answer        parsing.oip_response Answer=InferResponse write_header=_header
api.oip.compression   api.http.compression answer_coding=response_coding
api.oip.paths
api.oip.reading       parsing.oip_request read=parse Inference=ParsedRequest
api.openapi           as_json=_as_json describe=build
api.options           parsing.options Vocabulary=RouteSchema
api.pages             api.routes.static
api.protocol          api.http.protocol Protocol=HttpProtocol
api.residents         api.routes.tensors upload=upload_tensors drop=delete_tensor
api.routes            create_router=attnd.compat.embedding:create_router
api.schemas           parsing.schemas
api.service           compat.embedding
api.shortcut          api.templates Shortcut=TemplateCache Form=RequestTemplate
api.sink              api.http.protocol Sink=DirectBodyReader
api.spinner           api.state Spinner=BusyPoller
api.stalls            api.http.slow_clients Patience=StallPolicy Lag=StallTracker
api.steps             api.templates Steps=TemplateCache Sighting=HeaderKey
api.tiles             api.routes.explain
api.warm_heap
api.worker            api.main
engine.arena          ipc.arena ipc.allocator Slot=TensorRef
engine.board          ipc.shared_state Board=SharedState SEATS=SLOTS
engine.cached         engine.execution.cached_attention
engine.caches         engine.kv_cache.manager engine.kv_cache.cache Cache=KVCache Caches=KVCacheManager
                      Change=LayerUpdate Draft=ReservedUpdate
engine.child          ipc.process Child=ChildProcess Parent=ParentLink
engine.client         compat.embedding ipc.engine_client
engine.commands       ipc.commands KeepTensors=UploadTensors SetTtl=FinishImport
engine.compute        engine.execution.executor Compute=Executor
engine.cuda_memory    engine.client_memory.cuda
engine.devices        device engine.kv_cache.block_pool
engine.express        engine.execution.decode_fast_path Express=DecodeFastPath Lane=DecodeGroup
engine.flat           ipc.messages StepForm=Template
engine.frames         ipc.channel
engine.heap           ipc.allocator Heap=ChunkHeap GRANULE=CHUNK_BYTES
engine.holes          engine.kv_cache.block_pool Holes=FreeList
engine.keeper         engine.command_handler Keeper=CommandHandler
engine.lines          engine.fair_share Lines=PerCacheQueues
engine.loans          engine.client_memory.binding engine.execution.templates Loan=RegionBinding Repeat=Replay
engine.loop           Loop=EngineLoop
engine.messages       ipc.messages ipc.control compat.embedding RegionSlot=RegionRef Shared=RegionTensors
                      CommandOrder=RunCommand NeedsRoom=ResizeOutputs Room=OutputsResized
                      Finished=BatchFinished Done=CommandDone Failed=RequestFailed Forgotten=WorkerDrained
                      Refused=StartupFailed
engine.pace           engine.cost_model Pace=CostModel
engine.peers          ipc.channel Peer=WorkerConnection
engine.pool           engine.kv_cache.block_pool engine.kv_cache.page_registry Pool=BlockPool
                      Holding=BlockTable
engine.probe          supervisor.self_test
engine.pulse          engine.heartbeat
engine.queue          compat.embedding ipc.admission
engine.regions        engine.client_memory.registry Regions=RegionRegistry
engine.residents      engine.kv_cache.resident_tensors Resident=ResidentTensor Residents=ResidentTensors
engine.runner         engine.execution.batch_runner Runner=BatchRunner for_caller=error_for_client
engine.store          engine.kv_cache.pool_manager Store=PoolManager
engine.supervisor     compat.embedding supervisor.watchdog ipc.engine_client
engine.system_memory  engine.client_memory.posix
engine.tasks          engine.task Ran=LaunchTimes Until=WaitUntil dropped=cancelled
                      commit=commit_or_raise
engine.tickets        ipc.request_flags issue=reset abandon=try_cancel commit=try_commit
engine.vigil          supervisor.watchdog Vigil=Watchdog
wire.cache_file       parsing.cache_file
"""


def _moved(words: list[str]) -> Moved:
    homes = [f"attnd.{word}" for word in words if "=" not in word]
    return Moved(*homes, **dict(word.split("=") for word in words if "=" in word))


_ROWS = map(str.split, re.split(r"\n(?=\S)", _TABLE.strip()))
MOVED = {f"attnd.{module}": _moved(words) for module, *words in _ROWS}
