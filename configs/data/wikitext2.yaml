_target_: qat_plugin.experiments.text.PlainText
root: ???
tokenizer: ${model.name}
train_file: valid.txt  # a tenth the size of train.txt, and more than a short CPU run gets through
test_file: test.txt
text_field: text  # of a file of records, such as JSON Lines
context: 128
batch_size: 2
