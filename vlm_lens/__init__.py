"""Look inside vision-language models: `import vlm_lens as vl`."""

from vlm_lens._lazy import exports

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "load": "hooks.loading",
        "wrap": "hooks.loading",
        "Remote": "hooks.remote.settings",
        "HookedVLM": "hooks.model",
        "probe": "hooks.decorators",
        "edit": "hooks.decorators",
        "Probe": "hooks.decorators",
        "Edit": "hooks.decorators",
        "Context": "hooks.context",
        "Sample": "data.samples",
        "Video": "data.video",
        "Batch": "adapters.batch",
        "ROLES": "adapters.tokens",
        "Adapter": "adapters.base",
        "register_adapter": "adapters.registry",
        "overlay": "viz.overlay",
        "Result": "results.result",
        "Results": "results.collection",
        "load_results": "results.collection",
        "fit_transport": "lens.fit",
        "Transport": "lens.transport",
        "load_transport": "lens.transport",
        "load_jacobian_lens": "lens.published",
        "dissect": "concepts.run",
        "Study": "concepts.study",
        "load_study": "concepts.study",
        "look": "probes.look",
        "VLMLensError": "errors",
        "preset": "concepts.presets",
        "data": "",
        "dry_run": "",
        "errors": "",
        "paradigms": "",
        "probes": "",
        "stats": "",
        "testing": "",
    },
)
