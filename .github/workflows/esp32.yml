# Builds the committed controller with Espressif's own toolchain, which the test suite cannot do.
name: esp32

on: [push, pull_request]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: actions/cache@v4
        with:
          path: ~/.platformio
          key: platformio-${{ hashFiles('platformio.ini') }}
      - run: pip install "platformio>=6.2,<7" intelhex
      - run: pio run -e esp32dev
      - name: The kernel is in IRAM and the weights are in DRAM
        run: |
          nm .pio/build/esp32dev/firmware.elf > symbols.txt
          grep -E '^400[89].{4} . policy_eval_q$' symbols.txt
          grep -E '^3ff[b-f].{4} . policy_weights$' symbols.txt
      - name: The SDK calls the wrapper that cuts the motors, or the linker would have dropped it
        run: grep -E '^400[89].{4} . __wrap_esp_ipc_isr_stall_abort$' symbols.txt
