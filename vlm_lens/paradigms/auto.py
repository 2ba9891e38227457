"""Importing this module lets transformers' Auto classes load the reference models."""

from __future__ import annotations

from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor

from vlm_lens.paradigms.models.config import ReferenceConfig
from vlm_lens.paradigms.models.model import ReferenceForConditionalGeneration
from vlm_lens.paradigms.models.processor import ReferenceProcessor

__all__ = ["ReferenceConfig", "ReferenceForConditionalGeneration", "ReferenceProcessor"]

AutoConfig.register(ReferenceConfig.model_type, ReferenceConfig)
AutoModelForImageTextToText.register(ReferenceConfig, ReferenceForConditionalGeneration)
# With its head, since lmms-eval generates from whatever AutoModel gives it.
AutoModel.register(ReferenceConfig, ReferenceForConditionalGeneration)
AutoProcessor.register(ReferenceConfig, ReferenceProcessor)
