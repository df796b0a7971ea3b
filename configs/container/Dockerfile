FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
COPY train /train
RUN chmod 755 /train
