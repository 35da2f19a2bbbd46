BEGIN TRANSACTION;
CREATE TABLE treadle_events (
            session TEXT NOT NULL, seq BIGINT NOT NULL, event TEXT NOT NULL,
            PRIMARY KEY (session, seq));
INSERT INTO "treadle_events" VALUES('alice',1,'{"type":"SessionStarted","agent":"desk","owner":"alice","forked_from":"first","seq":1,"id":"e-1","at":1798000001.0}');
INSERT INTO "treadle_events" VALUES('alice',2,'{"type":"InputQueued","message":{"role":"user","content":[{"type":"text","text":"Refund 1042, 49 €.\nThanks!"},{"type":"image","data":"iVBORw0KGgo="},{"type":"file","data":"YSxiCg==","media_type":"text/csv","name":"orders.csv"},{"type":"file","url":"https://shop.example/1042.pdf"}]},"principal":{"id":"alice","scopes":["tools:*"],"claims":{"tenant":"eu"}},"options":{"force_tool":"refund","strategy":"native","settings":{"temperature":0.5,"top_p":0.9,"max_tokens":500,"stop":["END"],"seed":7,"thinking":"low","web_search":true,"cache":true,"options":{"user":"a"}},"limits":{"max_steps":9,"max_total_tokens":9000,"max_seconds":60.0,"max_cost":1.5},"surface":"web"},"agent":"desk","seq":2,"id":"in-1","at":1798000002.0}');
INSERT INTO "treadle_events" VALUES('alice',3,'{"type":"TurnStarted","input_id":"in-1","seq":3,"id":"e-3","at":1798000003.0}');
INSERT INTO "treadle_events" VALUES('alice',4,'{"type":"InputTaken","input_id":"in-1","seq":4,"id":"e-4","at":1798000004.0}');
INSERT INTO "treadle_events" VALUES('alice',5,'{"type":"SettingsChanged","setup":{"model":{"name":"claude-sonnet-5-6","provider":"anthropic","protocol":"anthropic","base_url":"https://api.anthropic.com/v1","strategy":"native","settings":{"temperature":0.5,"top_p":0.9,"max_tokens":500,"stop":["END"],"seed":7,"thinking":"low","web_search":true,"cache":true,"options":{"user":"a"}}},"system":"You run the desk.","preamble":[{"role":"user","content":"Hi"},{"role":"assistant","content":"Hello"}],"tools":[{"name":"refund","description":"Send money back.","parameters":{"type":"object"}}],"output_schema":{"type":"string"},"strategy":"native","settings":{"cache":true}},"seq":5,"id":"e-5","at":1798000005.0}');
INSERT INTO "treadle_events" VALUES('alice',6,'{"type":"ToolsRevealed","names":["recall"],"seq":6,"id":"e-6","at":1798000006.0}');
INSERT INTO "treadle_events" VALUES('alice',7,'{"type":"Replied","reply":{"parts":[{"type":"reasoning","text":"It is due.","state":{"signature":"c2ln"}},{"type":"opaque","state":{"type":"server_tool_use"}},{"type":"text","text":"One moment.","state":{"id":"m1"}},{"type":"call","id":"t1","name":"refund","arguments":{"cents":4900},"state":{"id":"f1"}},{"type":"call","id":"t2","name":"ask_user","arguments":{}},{"type":"call","id":"t3","name":"mail","arguments":null,"raw_arguments":"{\"to\": \"al","cut_off":true}],"usage":{"input_tokens":100,"output_tokens":20,"cache_read_tokens":30,"cache_write_tokens":10,"web_search_requests":1,"cache_write_1h_tokens":5},"finish_reason":"tool_calls","raw_finish_reason":"tool_use","sources":[{"url":"https://shop.example/terms","title":"Terms"},{"url":"https://shop.example/"}],"model_id":"claude-sonnet-5-6","provider":"anthropic","origin":"anthropic/claude-sonnet-5-6","provider_metadata":{"id":"msg_1"},"pricing":{"input":2.0,"output":10.0,"cache_read":0.2,"cache_write":2.5,"web_search":10.0,"cache_write_1h":4.0},"billed":0.01},"call_ids":["call_1","call_2","call_3"],"forced_tool":"refund","duration":1.5,"seq":7,"id":"e-7","at":1798000007.0}');
INSERT INTO "treadle_events" VALUES('alice',8,'{"type":"ApprovalAsked","request":{"id":"ask-1","session":"alice","call_id":"call_1","tool":"refund","arguments":{"cents":4900},"principal":"alice","asked_at":1798000000.0,"expires_at":1798604800.0,"reason":"refund needs approval.","agent":"desk"},"call_id":"call_1","binding":"0f1e","seq":8,"id":"e-8","at":1798000008.0}');
INSERT INTO "treadle_events" VALUES('alice',9,'{"type":"TurnPaused","awaiting":["ask-1"],"seq":9,"id":"e-9","at":1798000009.0}');
INSERT INTO "treadle_events" VALUES('alice',10,'{"type":"ApprovalDecided","request_id":"ask-1","approved":true,"by":"manager","reason":"Within terms.","seq":10,"id":"e-10","at":1798000010.0}');
INSERT INTO "treadle_events" VALUES('alice',11,'{"type":"TurnResumed","seq":11,"id":"e-11","at":1798000011.0}');
INSERT INTO "treadle_events" VALUES('alice',12,'{"type":"CallStarted","call_id":"call_1","name":"refund","arguments":{"cents":4900},"key":"key-1","seq":12,"id":"e-12","at":1798000012.0}');
INSERT INTO "treadle_events" VALUES('alice',13,'{"type":"CallFinished","call_id":"call_1","name":"refund","outcome":"unknown","content":[{"type":"text","text":"The outcome is unknown."}],"seq":13,"id":"e-13","at":1798000013.0}');
INSERT INTO "treadle_events" VALUES('alice',14,'{"type":"CallStarted","call_id":"call_2","name":"ask_user","arguments":{},"seq":14,"id":"e-14","at":1798000014.0}');
INSERT INTO "treadle_events" VALUES('alice',15,'{"type":"ApprovalAsked","request":{"id":"ask-2","session":"alice","call_id":"call_2","tool":"ask_user","arguments":{},"principal":"alice","asked_at":1798000000.0,"expires_at":1798604800.0,"kind":"answer"},"call_id":"call_2","seq":15,"id":"e-15","at":1798000015.0}');
INSERT INTO "treadle_events" VALUES('alice',16,'{"type":"CallParked","call_id":"call_2","awaiting":["ask-2"],"seq":16,"id":"e-16","at":1798000016.0}');
INSERT INTO "treadle_events" VALUES('alice',17,'{"type":"TurnPaused","awaiting":["ask-2"],"seq":17,"id":"e-17","at":1798000017.0}');
INSERT INTO "treadle_events" VALUES('alice',18,'{"type":"ApprovalDecided","request_id":"ask-2","approved":true,"by":"alice","answer":[{"type":"text","text":"By card."}],"seq":18,"id":"e-18","at":1798000018.0}');
INSERT INTO "treadle_events" VALUES('alice',19,'{"type":"TurnResumed","seq":19,"id":"e-19","at":1798000019.0}');
INSERT INTO "treadle_events" VALUES('alice',20,'{"type":"CallFinished","call_id":"call_2","name":"ask_user","outcome":"ok","content":[{"type":"text","text":"By card."},{"type":"image","data":"iVBORw0KGgo="}],"full_text":"By card. The one in my name.","sources":[{"url":"https://shop.example/terms","title":"Terms"},{"url":"https://shop.example/"}],"duration":0.25,"seq":20,"id":"e-20","at":1798000020.0}');
INSERT INTO "treadle_events" VALUES('alice',21,'{"type":"CallFinished","call_id":"call_3","name":"mail","outcome":"invalid","content":[{"type":"text","text":"It was cut off."}],"seq":21,"id":"e-21","at":1798000021.0}');
INSERT INTO "treadle_events" VALUES('alice',22,'{"type":"CallResolved","call_id":"call_1","content":[{"type":"text","text":"It went through."}],"by":"ops","seq":22,"id":"e-22","at":1798000022.0}');
INSERT INTO "treadle_events" VALUES('alice',23,'{"type":"Reminded","text":"The refund went through.","source":"settled","seq":23,"id":"e-23","at":1798000023.0}');
INSERT INTO "treadle_events" VALUES('alice',24,'{"type":"Spent","charge":{"usage":{"input_tokens":100,"output_tokens":20,"cache_read_tokens":30,"cache_write_tokens":10,"web_search_requests":1,"cache_write_1h_tokens":5},"model_id":"deepseek-flash","provider":"deepseek","pricing":{"input":2.0,"output":10.0,"cache_read":0.2,"cache_write":2.5,"web_search":10.0,"cache_write_1h":4.0},"at":1798000000.0,"billed":0.02,"tier":"flex"},"source":"researcher","step":true,"seq":24,"id":"e-24","at":1798000024.0}');
INSERT INTO "treadle_events" VALUES('alice',25,'{"type":"UnknownInherited","started":{"type":"CallStarted","call_id":"call_9","name":"wire","arguments":{"cents":1},"seq":4,"id":"sub-1","at":1798000000.0},"seq":25,"id":"e-25","at":1798000025.0}');
INSERT INTO "treadle_events" VALUES('alice',26,'{"type":"UnknownInherited","started":{"type":"CallStarted","call_id":"call_8","name":"sync","arguments":{},"seq":6,"id":"sub-2","at":1798000000.0},"repeatable":true,"seq":26,"id":"e-26","at":1798000026.0}');
INSERT INTO "treadle_events" VALUES('alice',27,'{"type":"PluginEvent","name":"todos","data":[{"text":"Refund","status":"completed"}],"seq":27,"id":"e-27","at":1798000027.0}');
INSERT INTO "treadle_events" VALUES('alice',28,'{"type":"Replied","reply":{"parts":[{"type":"text","text":"Refunded 退款."}],"usage":{"input_tokens":150,"output_tokens":5},"finish_reason":"length"},"unfinished":true,"seq":28,"id":"e-28","at":1798000028.0}');
INSERT INTO "treadle_events" VALUES('alice',29,'{"type":"Replied","reply":{"finish_reason":"refusal","refusal":"I can say no more."},"seq":29,"id":"e-29","at":1798000029.0}');
INSERT INTO "treadle_events" VALUES('alice',30,'{"type":"TurnEnded","status":"completed","seq":30,"id":"e-30","at":1798000030.0}');
INSERT INTO "treadle_events" VALUES('alice',31,'{"type":"Compacted","replace":{"2":{"role":"tool","content":[{"type":"result","call_id":"t1","name":"refund","content":[{"type":"text","text":"[pruned]"}],"is_error":true},{"type":"result","call_id":"t2","name":"ask_user","content":[]},{"type":"result","call_id":"t3","name":"mail","content":[]}]}},"drop":1,"summary":"Alice wants 49 € back.","reason":"manual","data":{"notes":[]},"seq":31,"id":"e-31","at":1798000031.0}');
INSERT INTO "treadle_events" VALUES('alice',32,'{"type":"Spent","charge":{"usage":{"input_tokens":50,"output_tokens":5}},"source":"compaction","seq":32,"id":"e-32","at":1798000032.0}');
INSERT INTO "treadle_events" VALUES('alice',33,'{"type":"InputQueued","call":{"type":"call","id":"direct","name":"find_order","arguments":{"order_id":"1042"}},"seq":33,"id":"in-2","at":1798000033.0}');
INSERT INTO "treadle_events" VALUES('alice',34,'{"type":"TurnStarted","input_id":"in-2","seq":34,"id":"e-34","at":1798000034.0}');
INSERT INTO "treadle_events" VALUES('alice',35,'{"type":"InputTaken","input_id":"in-2","seq":35,"id":"take-2","at":1798000035.0}');
INSERT INTO "treadle_events" VALUES('alice',36,'{"type":"CallFinished","call_id":"call_take-2","name":"find_order","outcome":"not_run","content":[{"type":"text","text":"It did not run."}],"seq":36,"id":"e-36","at":1798000036.0}');
INSERT INTO "treadle_events" VALUES('alice',37,'{"type":"TurnEnded","status":"failed","error_type":"LimitReached","error":"The turn ran out of time.","seq":37,"id":"e-37","at":1798000037.0}');
INSERT INTO "treadle_events" VALUES('alice',38,'{"type":"InputQueued","message":{"role":"user","content":"Where is it?"},"steer":true,"seq":38,"id":"in-3","at":1798000038.0}');
INSERT INTO "treadle_events" VALUES('alice',39,'{"type":"TurnStarted","input_id":"in-3","seq":39,"id":"e-39","at":1798000039.0}');
INSERT INTO "treadle_events" VALUES('alice',40,'{"type":"InputTaken","input_id":"in-3","seq":40,"id":"e-40","at":1798000040.0}');
INSERT INTO "treadle_events" VALUES('alice',41,'{"type":"SettingsChanged","setup":{"model":{"name":"echo"}},"seq":41,"id":"e-41","at":1798000041.0}');
INSERT INTO "treadle_events" VALUES('alice',42,'{"type":"CancelAsked","input_id":"in-3","seq":42,"id":"e-42","at":1798000042.0}');
INSERT INTO "treadle_events" VALUES('alice',43,'{"type":"Interrupted","text":"It is on its w","seq":43,"id":"e-43","at":1798000043.0}');
INSERT INTO "treadle_events" VALUES('alice',44,'{"type":"TurnEnded","status":"cancelled","seq":44,"id":"e-44","at":1798000044.0}');
CREATE TABLE treadle_format (version INTEGER PRIMARY KEY);
INSERT INTO "treadle_format" VALUES(1);
CREATE TABLE treadle_sessions (
            id TEXT PRIMARY KEY, agent TEXT NOT NULL DEFAULT '', owner TEXT, parent TEXT,
            title TEXT NOT NULL DEFAULT '', created_at DOUBLE PRECISION NOT NULL DEFAULT 0,
            updated_at DOUBLE PRECISION NOT NULL DEFAULT 0, seq BIGINT NOT NULL DEFAULT 0,
            waiting BOOLEAN NOT NULL DEFAULT FALSE, minute BIGINT NOT NULL DEFAULT 0);
INSERT INTO "treadle_sessions" VALUES('alice','desk','alice',NULL,'Refund 1042, 49 €. Thanks!',1798000001.0,1798000044.0,44,0,29966667);
CREATE TABLE treadle_uses (
            key TEXT NOT NULL, n BIGINT NOT NULL, expires DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (key, n));
CREATE INDEX treadle_recent ON treadle_sessions (minute) WHERE parent IS NULL;
CREATE INDEX treadle_owned ON treadle_sessions (owner, minute) WHERE owner IS NOT NULL;
CREATE INDEX treadle_children ON treadle_sessions (parent) WHERE parent IS NOT NULL;
CREATE INDEX treadle_waiting ON treadle_sessions (minute) WHERE waiting;
CREATE INDEX treadle_expiry ON treadle_uses (expires);
COMMIT;
