# Pushing a tag such as v0.2.0 makes a release with the wheel attached.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ./run wheel
      - name: Check that the tag names this version
        run: ls dist/epweave-"${GITHUB_REF_NAME#v}"-*.whl
      - name: Install the wheel, then rewrite and revert with it
        run: |
          pip install --no-index dist/*.whl
          cp -r fixtures/runtime "$RUNNER_TEMP/models"
          epweave rewrite "$RUNNER_TEMP/models/models.py"
          grep -q _forward_impl "$RUNNER_TEMP/models/models.py"
          epweave revert "$RUNNER_TEMP/models/models.py"
          diff -r fixtures/runtime "$RUNNER_TEMP/models"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  release:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
