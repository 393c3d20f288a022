"""Thinking States (Amos et al., arXiv 2602.08332) around any causal stack."""

from tokenmixers.integrations.thinking.model import StreamOutput, TeacherForcedOutput, ThinkingCache, ThinkingStates

__all__ = ["StreamOutput", "TeacherForcedOutput", "ThinkingCache", "ThinkingStates"]
