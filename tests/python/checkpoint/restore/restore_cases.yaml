# What a restore must make of each directory, in Python and in C++.
#
# made_by   What is done to the directory, in order: methods of `Run` in test_restore_policy.py.
# step      The step that is asked for, if any.
# gives     The step that is restored. With neither this nor `raises`, there is no checkpoint.
# skips     The steps that it warns of, each with a word of the reason.
# raises    The error, and words of its message.
# stock     The step is stock DCP's, so C++ returns Unsupported in its place.

no directory:
  made_by: []
the highest of steps saved in order:
  made_by: [save 1 2 3]
  gives: 3
a lower step that was saved later:
  made_by: [save 1 2 9, save 3]
  gives: 3
a step that was saved again:
  made_by: [save 1 2, save 2]
  gives: 2
a step that is asked for:
  made_by: [save 1 2 3]
  step: 2
  gives: 2
a step that is asked for and is not there:
  made_by: [save 1 2]
  step: 7
  raises: [NotFound, step 7]

damaged data:
  made_by: [save 1 2, damage_data 2]
  gives: 1
  skips: {2: model.weight}
a damaged manifest:
  made_by: [save 1 2, damage_manifest 2]
  gives: 1
  skips: {2: stoker.json}
a lost data file:
  made_by: [save 1 2, remove 2 *.distcp]
  gives: 1
  skips: {2: distcp}
two damaged steps:
  made_by: [save 1 2 3, damage_data 3, damage_manifest 2]
  gives: 1
  skips: {3: model.weight, 2: stoker.json}
damage in an older step:
  made_by: [save 1 2, damage_data 1]
  gives: 2
damage in every step:
  made_by: [save 1 2, damage_data 1, damage_manifest 2]
  raises: [Corrupt, step 1, step 2]
damage in the step that is asked for:
  made_by: [save 1 2, damage_data 2]
  step: 2
  raises: [Corrupt, model.weight]

a lost manifest:
  made_by: [save 1 2, remove 2 stoker.json]
  gives: 2
a lost manifest in the only step:
  made_by: [save 1, remove 1 stoker.json]
  gives: 1
a lost manifest and index in the only step:
  made_by: [save 1, remove 1 *.json]
  raises: [Corrupt, step-1]
whole parts that were never committed:
  made_by: [save 1 2, remove 2 stoker.json .metadata]
  gives: 2
whole parts that were never committed and are damaged:
  made_by: [save 1 2, remove 2 stoker.json .metadata, damage_data 2]
  gives: 1
  skips: {2: model.weight}
an incomplete step:
  made_by: [save 1 2, remove 2 *.json .metadata]
  gives: 1
  skips: {2: never completed}
only an incomplete step:
  made_by: [save 1, remove 1 *.json .metadata]
  skips: {1: never completed}
an incomplete step that is asked for:
  made_by: [save 1 2, remove 2 *.json .metadata]
  step: 2
  raises: [NotFound, step 2]

a step in a newer format:
  made_by: [save 1 2, upgrade 2]
  raises: [Unsupported, version 99]
a lower step in a newer format:
  made_by: [save 1 2, upgrade 1]
  raises: [Unsupported, version 99]
a step that is asked for beside one in a newer format:
  made_by: [save 1 2, upgrade 2]
  step: 1
  gives: 1

only stock steps:
  made_by: [stock 1 step-1, stock 2 checkpoint_2]
  gives: 2
  stock: true
a stock step that is newer and higher:
  made_by: [save 100, stock 500 step-500]
  gives: 500
  stock: true
a stock step that is older and lower:
  made_by: [stock 1 step-1, save 2]
  gives: 2
a stock step that is newer and lower:
  made_by: [save 5, stock 2 step-2]
  raises: [InvalidArgument, step-2, step-5]
a stock step behind a damaged one:
  made_by: [stock 1 step-1, save 2, damage_manifest 2]
  gives: 1
  skips: {2: stoker.json}
  stock: true

a step that was renamed to another number:
  made_by: [save 1 2, rename 2 step-7]
  gives: 7
a step that was renamed in another style:
  made_by: [save 1 2, rename 2 checkpoint_2]
  gives: 2
a step that was put aside:
  made_by: [save 1 2, rename 2 bad-step-2]
  gives: 1

a link to another run's newer step:
  made_by: [save 1, link 2]
  gives: 2
a link that this run has gone on from:
  made_by: [link 1, save 2]
  gives: 2
a link to a damaged step:
  made_by: [save 1, link 2, damage_data 2]
  gives: 1
  skips: {2: model.weight}

a diverged step:
  made_by: [save 1, diverge 2 3]
  gives: 1
  skips: {3: diverged, 2: diverged}
a diverged step that is asked for:
  made_by: [save 1, diverge 2]
  step: 2
  gives: 2
only diverged steps:
  made_by: [diverge 1]
  raises: [Corrupt, diverged]
a stray NaN:
  made_by: [save 1, stray_nan 2]
  gives: 2

a rewind:
  made_by: [save 1 2 3, rewind 1]
  gives: 1
a save after a rewind:
  made_by: [save 1 2 9, rewind 1, save 2]
  gives: 2
a step that is asked for after a rewind:
  made_by: [save 1 2 3, rewind 1]
  step: 3
  gives: 3
a rewind that is undone:
  made_by: [save 1 2 3, rewind 1, rewind 3]
  gives: 3
damage in the step that was rewound to:
  made_by: [save 1 2 3, rewind 2, damage_data 2]
  gives: 1
  skips: {2: model.weight}
damage in all that a rewind left:
  made_by: [save 1 2, rewind 1, damage_data 1]
  raises: [Corrupt, step 1]
damage in a step that a rewind abandoned:
  made_by: [save 1 2, rewind 1, damage_data 2]
  gives: 1
a rewind past a stock step:
  made_by: [save 1, stock 2 step-2, rewind 1]
  gives: 1

an unreadable manifest:
  made_by: [save 1 2, make_unreadable 2 stoker.json]
  raises: [StorageError, stoker.json]
unreadable data:
  made_by: [save 1 2, make_unreadable 2 *.distcp]
  raises: [StorageError, distcp]
unreadable data behind a damaged step:
  made_by: [save 1 2 3, damage_data 3, make_unreadable 2 *.distcp]
  raises: [StorageError, distcp]
unreadable data in an older step:
  made_by: [save 1 2, make_unreadable 1 *.distcp]
  gives: 2
a step that is asked for beside an unreadable one:
  made_by: [save 1 2, make_unreadable 2 stoker.json]
  step: 1
  gives: 1
