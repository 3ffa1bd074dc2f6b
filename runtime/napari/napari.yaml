name: jvs-denoise
display_name: jvs-denoise
contributions:
  commands:
    - id: jvs-denoise.widget
      title: Denoise, restore or reconstruct a volume
      python_name: jvs.runtime.napari.widget:InferenceWidget
  widgets:
    - command: jvs-denoise.widget
      display_name: Denoise
