name: gradviz
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.12
  - numpy
  - pandas
  - matplotlib-base
  - jinja2
  - msgspec
  - python-graphviz
  - pygraphviz>=2
  - anywidget
  - ipywidgets>=8.1
  - cloudpickle
  - psutil
  - tqdm
  - jupyterlab>=4.4
  - scikit-learn
  - gymnasium
  - transformers>=5
  - hatchling
  - pip
