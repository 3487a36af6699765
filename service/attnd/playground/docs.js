SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  validatorUrl: null, // the default is a badge from another host
  // Swagger UI saves a response's bytes only if it is an attachment. It would show any other as text.
  responseInterceptor(response) {
    if (response.headers["content-type"] === "application/x-safetensors") {
      response.headers["content-disposition"] ??= 'attachment; filename="result.safetensors"';
    }
    return response;
  },
});
