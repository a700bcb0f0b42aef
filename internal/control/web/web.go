// Package web is the server's web page, and the summaries that it shows. The
// page is static: its scripts read the HTTP API with the visitor's token, so it
// can show nothing that the API would not.
package web

import (
	"bytes"
	"cmp"
	"embed"
	"net/http"
	"path"
	"time"

	"github.com/berth/berth/api"
)

//go:embed assets
var assets embed.FS

// policy allows nothing from elsewhere, and no way from a string to markup.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Serve answers with one of the page's files, or with the page itself if the
// name is empty. It returns false, and writes nothing, if there is no such file.
func Serve(w http.ResponseWriter, r *http.Request, name string) bool {
	name = cmp.Or(name, "index.html")
	data, err := assets.ReadFile("assets/" + name)
	if err != nil {
		return false
	}
	// The system's table of types may be missing or wrong, and modules need the right one.
	types := map[string]string{".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
	header := w.Header()
	header.Set("Content-Type", types[path.Ext(name)]+"; charset=utf-8")
	header.Set("Content-Security-Policy", policy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-cache")
	http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(data))
	return true
}

// Visitor tells the page whom it serves.
type Visitor struct {
	api.Info
	// May lists the routes that the visitor's role may call, as in "GET /v1/claims".
	May []string `json:"may"`
}
