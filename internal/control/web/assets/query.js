// Tells what kind of thing a search text is. The server checks it.

const addressForm = /^(\d+(\.\d+){3}|[0-9a-f]*(:[0-9a-f]*){7}|[0-9a-f:]*::[0-9a-f:.]*)(\/\d+)?$/i;
const placeForm = /^(?:(?:\[(?<v6>.+)\]|(?<node>[^\s:]+)):)?(?<port>[1-9]\d{0,4})(?:\/(?<protocol>tcp|udp))?$/i;

// understand returns the text, with its source, or with its port and perhaps a node and a protocol.
export function understand(text = "") {
  if (addressForm.test(text)) return { text, source: text };
  const place = text.match(placeForm)?.groups;
  if (!place || Number(place.port) > 65535) return { text };
  return { text, port: place.port, node: place.v6 ?? place.node, protocol: place.protocol?.toLowerCase() };
}
