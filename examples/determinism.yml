# A GitHub Actions workflow: copy it to .github/workflows/. Add `--manifest FILE` to each command for your own kernels.
name: determinism

on: [push, pull_request]

permissions:
  contents: read

env:
  DETERMINISM: .venv/bin/megatron-gdp determinism

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make setup
      # Status 3 says that nothing failed and that there is no GPU.
      - name: Interpret and compile the kernels
        run: $DETERMINISM check --junit cpu.xml || test $? = 3
      - name: Every kernel is listed and has current evidence
        if: ${{ !cancelled() }}
        run: $DETERMINISM verify
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: cpu
          path: cpu.xml

  gpu:
    # Code from a fork must not run on your own machine.
    if: github.event_name == 'push'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make setup
      # Commit the result with `determinism merge evidence.json` whenever verify reports stale entries.
      - name: Run every check and record it
        run: $DETERMINISM record --evidence evidence.json --junit gpu.xml
      - name: Look for stray accesses and races
        if: ${{ !cancelled() }}
        run: $DETERMINISM check --checks memcheck racecheck --junit sanitizer.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu
          path: |
            evidence.json
            gpu.xml
            sanitizer.xml
