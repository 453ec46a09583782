// Puts the page together.

import { Alternatives } from "./alternatives.js";
import { setUpAttempts } from "./attempts.js";
import { setUpCommands } from "./commands.js";
import { Connection } from "./connection.js";
import { byId, say } from "./dom.js";
import { Draft } from "./draft.js";
import { Editor } from "./editor.js";
import { setUpGauge } from "./gauge.js";
import { Library } from "./library.js";
import { setUpPanels } from "./panels.js";
import { setUpPicking } from "./picking.js";
import { Settings } from "./settings.js";
import { setUpStories } from "./stories.js";
import { Writer } from "./writer.js";

const draft = new Draft();
const settings = new Settings();
const connection = new Connection();
const writer = new Writer(draft, connection, settings);
const editor = new Editor(draft, settings, writer);
const alternatives = new Alternatives(draft, writer, editor);
const library = new Library(draft, () => writer.isWriting);

setUpCommands({ draft, writer, editor, alternatives });
setUpPicking({ draft, alternatives });
setUpAttempts({ draft, writer, editor });
setUpGauge({ draft, connection, settings, editor });
setUpStories({ library, draft, writer, editor });
setUpPanels();

connection.addEventListener("ready", () => {
  if (byId("status").classList.contains("error")) say("The server is ready.");
});

library.resume();
byId("text").readOnly = false; // until now, the stored story would have replaced what was typed
editor.showEnd();
connection.check();
