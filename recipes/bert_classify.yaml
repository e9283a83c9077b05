# Train BERT to classify the texts of a CSV file.
#   pipetrain recipe=bert_classify data.path=my_rows.csv
# For other column names, add 'data.columns={text:Comment,label:Verdict}'.
model: {kind: hf, name: google-bert/bert-base-uncased, task: text_classification}
data:
  kind: labelled  # the classes are the labels found in the file
  path: samples/reviews.csv  # a few made-up rows, to show the format
  eval_fraction: 0.2
optim: {kind: adamw, lr: 3.0e-5}
lr_schedule: {kind: linear, warmup_steps: 2}
train: {epochs: 3, batch_size: 8, microbatch_size: 2, decay: matrices}
