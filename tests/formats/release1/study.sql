BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'autotune/94b97069d1daf78a/080232e5');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_system_attributes" VALUES(1,1,'autotune:probes:8bda54b0cd9a9e78','{"groups": [{"layers": ["matmul0"], "variance": {"input": [3.2600117330724084e-09], "output": [4.147736755956602e-09], "weights": [2.134464359694099e-08]}, "peak": {"input": [9.725092731116547e-09], "output": [1.6239610545198957e-08], "weights": [2.429803913628348e-07]}, "out_of_range": {}}, {"layers": ["add0"], "variance": {"output": [1.5675861039092754e-08]}, "peak": {"output": [6.736538527007951e-08]}, "out_of_range": {}}, {"layers": ["matmul1"], "variance": {"input": [2.9223887638581223e-09], "output": [3.098097517422642e-09], "weights": [1.8125729096627436e-09]}, "peak": {"input": [1.4770481726600337e-08], "output": [1.4741520004690756e-08], "weights": [2.2794527154701427e-08]}, "out_of_range": {}}, {"layers": ["add1"], "variance": {"output": [4.097531691461187e-09]}, "peak": {"output": [1.8557636316529624e-08]}, "out_of_range": {}}, {"layers": ["matmul2"], "variance": {"input": [5.163314519877236e-09], "output": [1.9078698167319942e-09], "weights": [2.5744597085255815e-09]}, "peak": {"input": [1.4510849410953597e-08], "output": [1.0219082469120622e-08], "weights": [9.783961196774271e-09]}, "out_of_range": {}}, {"layers": ["add2"], "variance": {"output": [4.427136583157465e-09]}, "peak": {"output": [2.9590538019874657e-08]}, "out_of_range": {}}], "probed": true, "elements": {"add0_out": 32, "add1_out": 32, "b0": 16, "b1": 16, "b2": 4, "matmul0_out": 32, "matmul1_out": 32, "matmul2_out": 8, "relu0_out": 32, "relu1_out": 32, "w0": 128, "w1": 256, "w2": 64, "x": 16, "y": 8}, "depths": {"matmul0": 8, "matmul1": 16, "matmul2": 16}, "floor": [2.459650790263266e-15], "noise_floor": {"y": 1.4901161193847656e-07}}');
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'budget','{"y": 0.0003}');
INSERT INTO "study_user_attributes" VALUES(2,1,'identity','{"model": "c1a9fa1373e4ae7a", "data set": "03429b5fdd99212e", "shape profile": "--min-shapes x:1x8 --opt-shapes x:2x8 --max-shapes x:4x8", "error measure": "abs 8fbad084", "GPU type": "none", "runtime version": "simulate on ONNX Runtime 1.32.0", "NVIDIA_TF32_OVERRIDE": "unset", "set of plugins": "4f53cda18c2baa0c", "method of measuring": "1"}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'layer matmul0',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(2,1,'layer add0',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(3,1,'layer matmul1',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(4,1,'layer add1',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(5,1,'layer matmul2',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(6,1,'layer add2',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(7,1,'tf32',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(8,1,'barriers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(9,2,'layer matmul0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(10,2,'layer add0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(11,2,'layer matmul1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(12,2,'layer add1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(13,2,'layer matmul2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(14,2,'layer add2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(15,2,'tf32',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(16,2,'barriers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(17,3,'layer matmul0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(18,3,'layer add0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(19,3,'layer matmul1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(20,3,'layer add1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(21,3,'layer matmul2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(22,3,'layer add2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(23,3,'tf32',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(24,3,'barriers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(25,4,'layer matmul0',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(26,4,'layer add0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(27,4,'layer matmul1',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(28,4,'layer add1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(29,4,'layer matmul2',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(30,4,'layer add2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(31,4,'tf32',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(32,4,'barriers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(33,5,'layer matmul0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(34,5,'layer add0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(35,5,'layer matmul1',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(36,5,'layer add1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(37,5,'layer matmul2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(38,5,'layer add2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(39,5,'tf32',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(40,5,'barriers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(41,6,'layer matmul0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(42,6,'layer add0',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(43,6,'layer matmul1',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(44,6,'layer add1',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(45,6,'layer matmul2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(46,6,'layer add2',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fp16", "bf16", "fp32", "fp16_acc32", "compensated", "compensated_concat", "compensated_weights", "compensated_input", "compensated_fp16", "compensated_acc32"]}}');
INSERT INTO "trial_params" VALUES(47,6,'tf32',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(48,6,'barriers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'constraints:error','1.2744014859199524');
INSERT INTO "trial_system_attributes" VALUES(2,2,'constraints:error','-0.9995032946268717');
INSERT INTO "trial_system_attributes" VALUES(3,3,'constraints:error','0.9501646359761557');
INSERT INTO "trial_system_attributes" VALUES(4,4,'constraints:error','1.3344159126281738');
INSERT INTO "trial_system_attributes" VALUES(5,5,'constraints:error','0.10099713007609057');
INSERT INTO "trial_system_attributes" VALUES(6,6,'constraints:error','-0.45839246114095045');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'key','"90bc69327830dd45"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'label','"fp16"');
INSERT INTO "trial_user_attributes" VALUES(3,1,'policy','{"default": "fp16", "options": {"tf32": true, "profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}');
INSERT INTO "trial_user_attributes" VALUES(4,1,'owner','{"host": "ffef45726216c4f5", "pid": 20694, "since": 1798229859.78, "run": "c5d9a58d"}');
INSERT INTO "trial_user_attributes" VALUES(5,1,'record','{"label": "fp16", "policy": {"default": "fp16", "options": {"tf32": true, "profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}, "limits": "None None", "errors": {"y": 0.0006823204457759857}, "rms": {"y": 0.00022851435432893474}, "cost": 0.9999999999999999, "seconds": 0.013007260999984283}');
INSERT INTO "trial_user_attributes" VALUES(6,2,'key','"4734be28f9f39ff4"');
INSERT INTO "trial_user_attributes" VALUES(7,2,'label','"fp32"');
INSERT INTO "trial_user_attributes" VALUES(8,2,'policy','{"default": "fp32", "options": {"profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}');
INSERT INTO "trial_user_attributes" VALUES(9,2,'owner','{"host": "ffef45726216c4f5", "pid": 20694, "since": 1798229859.78, "run": "c5d9a58d"}');
INSERT INTO "trial_user_attributes" VALUES(10,2,'record','{"label": "fp32", "policy": {"default": "fp32", "options": {"profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}, "limits": "None None", "errors": {"y": 1.4901161193847656e-07}, "rms": {"y": 4.6849184866547876e-08}, "cost": 2.05702479470342, "seconds": 0.011678929000026983}');
INSERT INTO "trial_user_attributes" VALUES(11,3,'key','"5a012623afddf48a"');
INSERT INTO "trial_user_attributes" VALUES(12,3,'label','"fp32+tf32"');
INSERT INTO "trial_user_attributes" VALUES(13,3,'policy','{"default": "fp32", "options": {"tf32": true, "profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}');
INSERT INTO "trial_user_attributes" VALUES(14,3,'owner','{"host": "ffef45726216c4f5", "pid": 20694, "since": 1798229859.78, "run": "c5d9a58d"}');
INSERT INTO "trial_user_attributes" VALUES(15,3,'record','{"label": "fp32+tf32", "policy": {"default": "fp32", "options": {"tf32": true, "profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}, "limits": "None None", "errors": {"y": 0.0005850493907928467}, "rms": {"y": 0.00017389204873147869}, "cost": 2.0061083787735825, "seconds": 0.016154873000232328}');
INSERT INTO "trial_user_attributes" VALUES(16,4,'key','"6aa471cbff85040d"');
INSERT INTO "trial_user_attributes" VALUES(17,4,'label','"products fp16"');
INSERT INTO "trial_user_attributes" VALUES(18,4,'policy','{"default": "fp16", "operators": {"Add": "fp32"}, "options": {"tf32": true, "profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}');
INSERT INTO "trial_user_attributes" VALUES(19,4,'owner','{"host": "ffef45726216c4f5", "pid": 20694, "since": 1798229859.78, "run": "c5d9a58d"}');
INSERT INTO "trial_user_attributes" VALUES(20,4,'record','{"label": "products fp16", "policy": {"default": "fp16", "operators": {"Add": "fp32"}, "options": {"tf32": true, "profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}, "limits": "None None", "errors": {"y": 0.0007003247737884521}, "rms": {"y": 0.00023396465076207308}, "cost": 1.3070259880569177, "seconds": 0.0181405060002362}');
INSERT INTO "trial_user_attributes" VALUES(21,5,'key','"63844716059ad966"');
INSERT INTO "trial_user_attributes" VALUES(22,5,'label','"mix"');
INSERT INTO "trial_user_attributes" VALUES(23,5,'policy','{"default": "fp32", "layers": {"matmul1": "fp16"}, "options": {"profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}');
INSERT INTO "trial_user_attributes" VALUES(24,5,'owner','{"host": "ffef45726216c4f5", "pid": 20694, "since": 1798229859.78, "run": "c5d9a58d"}');
INSERT INTO "trial_user_attributes" VALUES(25,5,'record','{"label": "mix", "policy": {"default": "fp32", "layers": {"matmul1": "fp16"}, "options": {"profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}, "limits": "None None", "errors": {"y": 0.00033029913902282715}, "rms": {"y": 7.81320268191476e-05}, "cost": 1.6496934672647223, "seconds": 0.01825588199972117}');
INSERT INTO "trial_user_attributes" VALUES(26,6,'key','"6fa630ad4e8eeebc"');
INSERT INTO "trial_user_attributes" VALUES(27,6,'label','"mix"');
INSERT INTO "trial_user_attributes" VALUES(28,6,'policy','{"default": "fp32", "layers": {"add1": "fp16"}, "options": {"profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}');
INSERT INTO "trial_user_attributes" VALUES(29,6,'owner','{"host": "ffef45726216c4f5", "pid": 20694, "since": 1798229859.78, "run": "c5d9a58d"}');
INSERT INTO "trial_user_attributes" VALUES(30,6,'record','{"label": "mix", "policy": {"default": "fp32", "layers": {"add1": "fp16"}, "options": {"profile": {"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}}}}, "limits": "None None", "errors": {"y": 0.00016248226165771484}, "rms": {"y": 6.934328510511554e-05}, "cost": 1.9918517823132282, "seconds": 0.017369970999880024}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,9.99999999999999888977e-01,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,2.05702479470342,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,2.00610837877358250125e+00,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,1.30702598805691772021e+00,'FINITE');
INSERT INTO "trial_values" VALUES(5,5,0,1.64969346726472232411e+00,'FINITE');
INSERT INTO "trial_values" VALUES(6,6,0,1.99185178231322823627e+00,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 20:17:42.377405','2026-12-25 20:17:42.455337');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-25 20:17:42.468629','2026-12-25 20:17:42.532845');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-25 20:17:42.542908','2026-12-25 20:17:42.604495');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-25 20:17:42.615080','2026-12-25 20:17:42.672497');
INSERT INTO "trials" VALUES(5,4,1,'COMPLETE','2026-12-25 20:17:42.705890','2026-12-25 20:17:42.765011');
INSERT INTO "trials" VALUES(6,5,1,'COMPLETE','2026-12-25 20:17:42.787925','2026-12-25 20:17:42.849701');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
