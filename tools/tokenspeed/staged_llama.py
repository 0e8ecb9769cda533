"""Lets a `llama` run in pipeline stages. TokenSpeed's own staged models are too large for the interpreter."""

from tokenspeed.runtime.distributed.pp_stage import PPStageState, pp_layer_window
from tokenspeed.runtime.models.llama import LlamaForCausalLM, LlamaModel
from tokenspeed.runtime.utils.common import PPMissingLayer


class StagedLlama(LlamaModel):
    def __init__(self, config, *args, **kwargs):
        super().__init__(config, *args, **kwargs)
        self.window = range(*pp_layer_window(config.num_hidden_layers, self.mapping))
        for number in set(range(config.num_hidden_layers)).difference(self.window):
            self.layers[number] = PPMissingLayer()

    def pp_stage_state_spec(self, num_tokens, _device):
        shape, dtype = (num_tokens, self.config.hidden_size), self.norm.weight.dtype
        return [("hidden_states", shape, dtype), ("residual", shape, dtype)]

    def forward(self, input_ids, positions, ctx, pp_inbound=None, **others):
        if not self.mapping.has_pp:
            return super().forward(input_ids, positions, ctx, **others)
        hidden, residual = pp_inbound.tensors() if pp_inbound else (self.embed_tokens(input_ids), None)
        for number in self.window:
            hidden, residual = self.layers[number](positions, hidden, ctx, residual)
        if not self.mapping.is_last_pp_rank:
            return PPStageState(hidden, residual), None
        return self.layers[-1].comm_manager.final_norm(hidden, residual, ctx, self.norm)[0], None


def install():
    LlamaForCausalLM.model_cls = StagedLlama
