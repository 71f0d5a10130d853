-- Results that a sink has not taken yet, as the messages of their topics. Ids are never handed out twice.
CREATE TABLE results (id INTEGER PRIMARY KEY AUTOINCREMENT, topic TEXT NOT NULL, data BLOB NOT NULL)
