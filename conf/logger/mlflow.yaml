# A progress bar, metrics.jsonl, and an MLflow run, by default in output_dir/mlflow.db. Needs spanloom[mlflow].
name: mlflow
