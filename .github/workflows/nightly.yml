name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the frameworks and the large test files
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          # The tests install the base on both; tox runs on the last.
          python-version: |
            3.13
            3.11
      - uses: actions/cache/restore@v4
        with:
          path: nightly/history.sqlite
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-
      - name: Install the newest llama.cpp
        run: |
          conda create -q -y -p "$RUNNER_TEMP/llama.cpp" --override-channels -c conda-forge llama.cpp
          mkdir "$RUNNER_TEMP/bin" && ln -s "$RUNNER_TEMP"/llama.cpp/bin/llama-* "$RUNNER_TEMP/bin"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - run: python -m pip install tox && python -m tox -e nightly
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: nightly/history.sqlite
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly
          path: nightly/

  lowest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the newest llama.cpp
        run: |
          conda create -q -y -p "$RUNNER_TEMP/llama.cpp" --override-channels -c conda-forge llama.cpp
          mkdir "$RUNNER_TEMP/bin" && ln -s "$RUNNER_TEMP"/llama.cpp/bin/llama-* "$RUNNER_TEMP/bin"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - run: python -m pip install tox && python -m tox -e lowest
