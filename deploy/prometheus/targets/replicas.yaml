- targets: ["attnd-0:8000"]
  labels: {instance: attnd-0}
