"""This plugin exports for ExecuTorch's Vulkan backend, which runs on the GPUs of Android phones.

It has no runner, so etx verifies on the host's runtime. No wheel of ExecuTorch has VulkanBackend, and the programs are
therefore unverified.
"""

import etx

ETX_API = 1


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    passes = ("common/missing-kernels",)
    return [
        etx.RecipeSpec("fp32", "Vulkan GPUs, float32", passes=passes),
        etx.RecipeSpec("fp16", "Vulkan GPUs, float16", passes=passes),
    ]


@etx.hookimpl
def create_recipe(name: str) -> etx.ExportRecipe:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    is_half = name == "fp16"
    partitioner = VulkanPartitioner({"force_fp16": is_half})
    return etx.ExportRecipe(
        lowering_recipe=etx.LoweringRecipe(partitioners=[partitioner], suggests_cpu_recipe="xnnpack/fp32"),
        min_sqnr=25 if is_half else None,  # The graph stays float32, so the default floor would be that of float32.
    )


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return []
