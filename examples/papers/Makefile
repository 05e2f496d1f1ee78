# The five papers' systems, each in three protocols, compared with boosted trees. Safe under make -j.
#
#   make -j2 DATA=train_test_network.csv SEED="0 1 2" ATTACKS="ddos password scanning"
#   make fog-cnn-lstm DATA=CICIoT2023/ IMPORT="--sample 500000" LABEL="--group fog"
#
# Each paper's target writes OUT/PAPER.md, and the default target writes OUT/comparison.md.
# A run is OUT/SYSTEM.PROTOCOL.SEED.parquet. It is rebuilt when a variable that it uses changes.

DATA ?=
IMPORT ?=
LABEL ?=
OUT ?= results
# Each seed is trained on the split of the first.
SEED ?= 0
PAPERS ?= tl-cbam-el abcnn meta-learner fog-cnn-lstm attention-cnn-lstm
# published: the paper's network with its leaks. paper: the same without them. tuned: iotctl's.
PROTOCOLS ?= published paper tuned

# Context columns that the published protocols keep as features, such as seq or src_ip.
IDENTIFIERS ?=
# The meta-learner's three attacks. Default: the three largest.
ATTACKS ?=
BACKBONES ?= vgg16 resnet50 mobilenet efficientnet
# The folds of ABCNN's five to run.
FOLDS ?= 1 2 3 4 5
GRID ?= --activation relu,leaky-relu --optimizer adam,rmsprop --batch-size 8,16,32
# More flags for every network, or for the paper's image models: --epochs 2, --image-size 64.
TRAIN ?=
PUBLISHED_IMAGES ?=

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:
.SECONDEXPANSION:
.PHONY: all FORCE $(PAPERS)

directory := $(dir $(lastword $(MAKEFILE_LIST)))
comma := ,
seeds = $(subst $(comma), ,$(SEED))
seeded = $(foreach s,$(seeds),$(OUT)/$(1).$s.parquet)
runs = $(foreach p,$(PROTOCOLS),$(call seeded,$(1).$p))
runs.tl-cbam-el = $(call runs,tl-cbam-el) $(call seeded,gbdt.tuned)
runs.abcnn = $(foreach k,$(FOLDS),$(call runs,abcnn-$k) $(call seeded,gbdt-$k.tuned))
runs.meta-learner = $(call runs,meta-learner) $(call seeded,one-attack-mlp.paper) \
  $(call seeded,gbdt-three.tuned)
runs.fog-cnn-lstm = $(call runs,fog-cnn-lstm) $(call seeded,gbdt.tuned)
runs.attention-cnn-lstm = $(call runs,attention-cnn-lstm) $(call seeded,gbdt-tcp.tuned)
runs.comparison = $(foreach paper,$(PAPERS),$(runs.$(paper)))

all: $(OUT)/comparison.md
$(PAPERS): %: $(OUT)/%.md

# $(call uses,A B) names files that change whenever the variables A and B do.
uses = $(1:%=$(OUT)/variables/%)
reports = comparison $(PAPERS)
variables = DATA IMPORT LABEL IDENTIFIERS ATTACKS BACKBONES GRID TRAIN PUBLISHED_IMAGES split_seed
$(OUT)/variables/%: export value = $($(notdir $@))
$(call uses,$(variables) $(reports:%=runs.%)): FORCE
	@mkdir -p $(@D); [[ -e $@ && $$(< $@) == "$$value" ]] || printf '%s' "$$value" > $@

$(reports:%=$(OUT)/%.md): $(OUT)/%.md: $$(runs.$$*) $(call uses,runs.%)
	iotctl evaluate $(filter %.parquet,$^) --timings $(OUT)/timings.jsonl \
	  --report $@ --report $(OUT)/$*.html --json > $(OUT)/$*.json

import_data = iotctl import $(or $(DATA),$(error name a data set with DATA=FILE)) $(IMPORT) $(1) \
  $(if $(LABEL),| iotctl label $(LABEL)) -o $@
source = $(wildcard $(DATA)) $(call uses,DATA IMPORT LABEL)
$(OUT)/data.parquet: $(source)
	$(call import_data)
$(OUT)/with-identifiers.parquet: $(source) $(call uses,IDENTIFIERS)
	$(call import_data,$(IDENTIFIERS:%=--feature %))
$(OUT)/distinct.parquet: $(source) $(call uses,IDENTIFIERS)
	$(call import_data,$(IDENTIFIERS:%=--feature %) --drop-duplicates)

# In the rules below, the stem is PROTOCOL.SEED. The leak-free protocols split first. The published
# one fits its preparation on all rows, and then splits at random.
protocol = $(basename $*)
seed = --seed $(subst .,,$(suffix $*))
split_seed = --seed $(firstword $(seeds))
leak = $(if $(filter published,$(protocol)),--as-published)
variant = $(or $(leak),--variant $(protocol))
is_paper = $(filter-out tuned,$(protocol))
# The first argument of each is more flags for split.
read = $(if $(leak),cat $<,iotctl split $< $(split_seed) $(1))
split_late = $(if $(leak),iotctl split --by random $(split_seed) $(1) |)
train = iotctl train $(variant) $(seed) $(TRAIN) --timings $(OUT)/timings.jsonl
training = $(call uses,split_seed TRAIN)
# The table $(1) for the published protocol, and otherwise the one without identifiers.
input = $(OUT)/$(if $(leak),$(1),data).parquet

trees = iotctl train $(seed) --timings $(OUT)/timings.jsonl -o $@
$(OUT)/gbdt.%.parquet: $(OUT)/data.parquet $(training)
	$(read) | $(trees)

# Attention-Driven Transfer Learning Model for Improved IoT Intrusion Detection
$(OUT)/tl-cbam-el.%.parquet: $$(call input,distinct) $(training) $(call uses,BACKBONES PUBLISHED_IMAGES)
	$(read) | iotctl mi-select --top 10 $(leak) | iotctl balance -k 2 $(leak) $(split_seed) | \
	  iotctl imagify $(leak) | $(split_late) \
	  $(train) $(foreach b,$(BACKBONES),-m $b -m $b-cbam) $(if $(is_paper),$(PUBLISHED_IMAGES)) | \
	  iotctl ensemble --best 2 --name tl-cbam-el $(seed) -o $@

# ABCNN-IDS
define fold_rules
$(OUT)/abcnn-$(1).%.parquet: $$$$(call input,with-identifiers) $(training)
	$$(call read,--folds 5 --fold $(1)) | iotctl mi-select $$(leak) | \
	  $$(call split_late,--folds 5 --fold $(1)) $$(train) -m abcnn -o $$@
$(OUT)/gbdt-$(1).%.parquet: $(OUT)/data.parquet $(training)
	$$(call read,--folds 5 --fold $(1)) | $$(trees)
endef
$(foreach k,$(FOLDS),$(eval $(call fold_rules,$k)))

# Meta-Learner-Based Approach for Detecting Attacks on Internet of Things Networks
# The task is binary, on three attacks. Each network learns one; the others are unseen to it.
$(OUT)/attacks.txt: $(OUT)/data.parquet $(call uses,ATTACKS)
	iotctl inspect --json $< | python3 $(directory)rank_attacks.py $(ATTACKS) > $@
$(OUT)/three-attacks.parquet: $(OUT)/data.parquet $(OUT)/attacks.txt
	mapfile -t -s 3 others < $(OUT)/attacks.txt; \
	  if (($${#others[@]})); then iotctl label $< "$${others[@]/#/--drop=}" -o $@; else cp $< $@; fi
ten_best = $(read) | iotctl mi-select --top 10 $(leak) | $(split_late)
member = $(train) -m $(1) --classes "$$(sed -n $(2)p $(OUT)/attacks.txt)"
$(OUT)/meta-learner.%.parquet: $(OUT)/three-attacks.parquet $(training)
	$(ten_best) $(call member,rnn,1) | $(call member,lstm,2) | $(call member,cnn,3) | \
	  iotctl ensemble --method stack --name meta-learner $(variant) $(seed) -o $@
$(OUT)/one-attack-mlp.%.parquet: $(OUT)/three-attacks.parquet $(training)
	$(ten_best) $(call member,mlp,1) -o $@
$(OUT)/gbdt-three.%.parquet: $(OUT)/three-attacks.parquet $(training)
	$(read) | $(trees)

# A Lightweight Intrusion Detection System Using CNN and LSTM in Fog Computing
$(OUT)/fog-cnn-lstm.%.parquet: $$(call input,with-identifiers) $(training)
	$(read) | $(split_late) $(train) -m cnn-lstm -o $@

# An Efficient Self Attention-Based 1D-CNN-LSTM Network: binary, on TCP rows only
attention = $(train) -m attention-cnn-lstm $(if $(is_paper),$(GRID))
$(OUT)/tcp.parquet: $(OUT)/data.parquet
	iotctl label $< --binary | iotctl filter-tcp -o $@
$(OUT)/attention-cnn-lstm.%.parquet: $(OUT)/tcp.parquet $(training) $(call uses,GRID)
	$(read) | iotctl impute-knn $(leak) $(split_seed) | $(split_late) $(attention) | \
	  iotctl explain --top 7 $(seed) | $(attention) -o $@
$(OUT)/gbdt-tcp.%.parquet: $(OUT)/tcp.parquet $(training)
	$(read) | $(trees)
