"""PlatformIO's build script for the `native` and `emulator` environments."""

import os
from pathlib import Path

from SCons.Script import Default, DefaultEnvironment

env = DefaultEnvironment()
env.Append(CFLAGS=["-std=c11"], CCFLAGS=["-O2"])

if env["PIOENV"] == "emulator":
    # Code for the LX106 also runs on an LX6. Its assembler lacks MAC16 and register windows, so
    # assembly goes through LLVM's. A library in NAME_lx6.S is enabled by the macro NAME_LX6.
    for kernel in Path(env["PROJECT_SRC_DIR"], "generated", "library").glob("*_lx6.S"):
        function = kernel.stem.removesuffix("lx6") + "eval_q"
        env.Append(
            CPPDEFINES=[kernel.stem.upper(), ("WINDOWED_KERNEL", function)],
            LINKFLAGS=[f"-Wl,--wrap={function}"],
        )
    env.Replace(
        CC="xtensa-lx106-elf-gcc",
        LINK="$CC",
        PROGSUFFIX=".elf",
        LLVM_MC=os.environ.get("LLVM_MC", "llvm-mc-22"),
        ASPPCOM=[
            "$CC -E -P $_CPPDEFFLAGS $_CPPINCFLAGS $SOURCE -o ${TARGET}.s",
            '"$LLVM_MC" -triple=xtensa -mcpu=esp32 -filetype=obj ${TARGET}.s -o $TARGET',
        ],
    )
    env.Append(
        CCFLAGS=["-ffreestanding", "-ffunction-sections", "-mtext-section-literals", "-mlongcalls"],
        LINKFLAGS=["-nostdlib", "-Wl,--gc-sections", "-Wl,-T,firmware/ports/emulator/link.ld"],
        LIBS=["gcc"],
    )
else:
    env.Replace(CC=os.environ.get("CC") or "cc", LINK="$CC")
    env.Append(LIBS=["m"])

Default(env.BuildProgram())
